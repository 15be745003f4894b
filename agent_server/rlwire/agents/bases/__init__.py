"""Bases map observations to features. Any basis works with any learner."""
