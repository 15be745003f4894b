"""Restores the agent of a finished run, to query its values and to record an episode."""
