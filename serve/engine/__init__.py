"""The engine's own process. There no HTTP work competes for the interpreter lock, and if it
crashes or hangs, the server is left to tell its clients."""
