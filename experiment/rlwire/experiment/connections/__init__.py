"""Starts or connects to agents and environments, and links them."""
