"""Sarsa(λ), Expected Sarsa(λ) and Q(λ). All of the learning rule is in `update.py`."""
