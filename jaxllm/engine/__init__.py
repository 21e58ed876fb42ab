"""The engine: its loop, the thread that runs it, and its start-up."""
