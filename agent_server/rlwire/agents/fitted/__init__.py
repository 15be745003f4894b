"""Fitted Q iteration: a least-squares learner that reuses its experience."""
