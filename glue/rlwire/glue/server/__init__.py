"""The agent and environment servers: their policy, limits, child processes and hosted runs."""
