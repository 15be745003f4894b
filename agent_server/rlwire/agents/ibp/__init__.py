"""Incremental basis projection (Sun, Gomez, Ring and Schmidhuber, 2011)."""
