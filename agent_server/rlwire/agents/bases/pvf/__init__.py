"""Proto-value functions (Mahadevan and Maggioni, 2007)."""
