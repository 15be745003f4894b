"""The adapter for RL-Glue 3 programs, and the replacement for `rl_glue`."""
