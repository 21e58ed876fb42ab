"""Turns messages into a prompt, and the model's output into tool calls. Python, the command line,
training and the server all use this code."""
