"""Streams the tables of a results directory into per-run means and curves."""
