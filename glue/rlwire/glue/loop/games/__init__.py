"""Runs a game on the episode loop.

A `Match` presents the game to the loop as one environment, and a `Roster` presents the agents of
its players as one agent. The loop and its hooks therefore need no knowledge of players.
"""
