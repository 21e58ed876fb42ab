"""Medusa: its heads, their files, and the drafter that runs them."""
