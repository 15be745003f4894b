"""Splits an experiment into work items, and runs them on executors."""

# The module that worker processes import. The command line needs its name before NumPy is loaded.
WORKER_MODULE = "rlwire.experiment.scheduling.worker_main"
