"""The episode loop, the plans that it runs and the events that it reports."""
