"""Reproductions of two papers: their experiments, their figures and a test of each claim."""
