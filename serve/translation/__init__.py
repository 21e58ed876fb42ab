"""Translates other protocols onto the chat route: their requests to it, and its answers back."""
