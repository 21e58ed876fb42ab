"""HTTP, whatever the protocol above it."""
