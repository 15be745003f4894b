"""Validation of the values that agents, environments and clients send."""
