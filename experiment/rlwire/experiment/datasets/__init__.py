"""Reads datasets for offline learning, and exports recorded transitions."""
