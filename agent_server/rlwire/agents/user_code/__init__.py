"""Adapters for agents that users write in Python."""
