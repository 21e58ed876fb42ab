"""The server: each protocol is translated into calls on an engine in a process of its own."""
