"""Turns what users pass (prompts, chats, images and settings) into validated requests."""
