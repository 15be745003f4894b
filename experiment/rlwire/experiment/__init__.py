"""Run experiments and read their results."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlwire.experiment.api import resume, run, run_study
    from rlwire.experiment.incomplete import IncompleteError
    from rlwire.experiment.reporting import report
    from rlwire.experiment.stepper import Stepper
    from rlwire.experiment.storage.results import Results, load
    from rlwire.glue.errors import Diverged

__all__ = [
    "Diverged",
    "IncompleteError",
    "Results",
    "Stepper",
    "load",
    "report",
    "resume",
    "run",
    "run_study",
]

# Imported on first use, so that `rlwire --help` does not wait for NumPy.
_MODULES = {
    "Diverged": "glue.errors",
    "IncompleteError": "experiment.incomplete",
    "Results": "experiment.storage.results",
    "Stepper": "experiment.stepper",
    "load": "experiment.storage.results",
    "report": "experiment.reporting",
    "resume": "experiment.api",
    "run": "experiment.api",
    "run_study": "experiment.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlwire.{_MODULES[name]}"), name)
