"""The HTML report, and the figures and tables in its output directory."""
