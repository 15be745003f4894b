"""Saved agents that act and never learn: as sessions, and as objects for Python programs."""
