"""Between users and the engine loop: prompts to validated requests, tokens to text."""
