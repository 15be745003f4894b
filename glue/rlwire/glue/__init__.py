"""The contracts between agents and environments, and the packages that join the two."""

__version__ = "0.3.0"
