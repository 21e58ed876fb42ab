"""The layers that model families are built from, and the `Context` that they run in."""
