"""Adapters for external programs that speak the line protocol or RL-Glue.

Both protocols share one layer. A `stream` carries a program's bytes, a `listener` accepts its
connection, a `pool` gives one session at a time a `lease` on it, and a `broker` serves pools to
other processes. `factories` is the entry point.
"""
