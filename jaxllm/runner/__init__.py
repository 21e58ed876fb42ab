"""Runs steps on the devices: the compiled programs, their inputs, state and memory."""
