"""Confidence intervals and hypothesis tests. The sampling unit is always a whole run."""
