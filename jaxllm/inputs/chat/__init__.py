"""The one way from messages to a prompt, and from the model's output to tool calls. Python, the
command line, training and the server all take it."""
