"""Writes returns and metrics as TensorBoard event files, against training steps."""

import itertools
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from rlwire.experiment.config.records import Config
from rlwire.experiment.storage.tables import (
    COMPLETE_OUTCOMES,
    EPISODES,
    EVALUATION,
    METRICS,
    RunKey,
)
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.events import OUTCOMES, Episodes, Metrics

# A fast learner ends thousands of episodes in one event, which are averaged to this many points.
_MAX_POINTS = 100
_FILE_PREFIX = "events.out.tfevents."
_COMPLETE_OUTCOME_CODES = [OUTCOMES.index(outcome) for outcome in COMPLETE_OUTCOMES]

type _Point = tuple[str, int, float]  # A tag, a step and a value.


def require_tensorboard() -> None:
    """Raise `OptionError` unless TensorBoard is installed."""
    try:
        import tensorboard  # noqa: F401
    except ImportError:
        raise OptionError(
            "--tensorboard needs TensorBoard. Install rlwire with its tensorboard extra."
        ) from None


class TensorBoardWriter:
    """Writes an event file for each run, under `tensorboard/` in the directory of `writer`."""

    def __init__(self, writer: ResultsWriter, configs: Sequence[Config]) -> None:
        self._writer = writer
        self._configs = configs
        self._root = writer.directory.root / "tensorboard"
        self._step_counts: Counter[RunKey] = Counter()
        self._paths: dict[RunKey, Path] = {}

    def rebuild(self, keys: Collection[RunKey] | None = None) -> None:
        """Rewrite the events of the runs in `keys`, or of all runs, from the writer's rows."""
        if keys is None:
            run_count = self._writer.manifest.settings.runs
            keys = set(itertools.product(range(len(self._configs)), range(run_count)))
            directories = list(self._root.glob("*/run-*"))
        else:
            directories = list(map(self._get_run_directory, keys))
        for directory in directories:
            _remove_event_files(directory)
        for key in keys:
            self._paths.pop(key, None)
            self._step_counts.pop(key, None)
        for key, rows in self._writer.read_rows(EPISODES, keys):
            self._add_training_rows(key, rows, np.isin(rows["outcome"], COMPLETE_OUTCOMES))
        for key, rows in self._writer.read_rows(EVALUATION, keys):
            self._add_evaluation_rows(key, rows, rows["trained_steps"])
        for key, rows in self._writer.read_rows(METRICS, keys):
            self._write_points(key, rows[["name", "step", "value"]].tolist())

    def add_episodes(self, config: int, event: Episodes) -> None:
        """Write the returns and lengths in `event`."""
        trained_steps = np.asarray(event.trained_steps)
        if not len(trained_steps):
            trained_steps = np.full(len(event.rows), -1)
        for run in np.unique(event.rows["run"]).tolist():
            mask = event.rows["run"] == run
            rows = event.rows[mask]
            if event.evaluation:
                self._add_evaluation_rows((config, run), rows, trained_steps[mask])
            else:
                is_complete = np.isin(rows["outcome"], _COMPLETE_OUTCOME_CODES)
                self._add_training_rows((config, run), rows, is_complete)

    def add_metrics(self, config: int, metrics: Metrics) -> None:
        """Write the values in `metrics`."""
        for run, step, value in zip(metrics.runs, metrics.steps, metrics.values, strict=True):
            self._write_points((config, run), [(metrics.name, step, value)])

    def _add_training_rows(self, key: RunKey, rows: Array, is_complete: Array) -> None:
        steps = self._step_counts[key] + np.cumsum(rows["steps"])
        self._step_counts[key] = int(steps[-1])
        indices = np.flatnonzero(is_complete)
        groups = np.array_split(indices, min(len(indices), _MAX_POINTS)) if len(indices) else []
        self._write_points(key, _average_groups("episode", rows, steps, groups))

    def _add_evaluation_rows(self, key: RunKey, rows: Array, trained_steps: Array) -> None:
        steps = np.where(trained_steps < 0, self._step_counts[key], trained_steps)
        groups = [np.flatnonzero(steps == step) for step in np.unique(steps)]
        self._write_points(key, _average_groups("evaluation", rows, steps, groups))

    def _write_points(self, key: RunKey, points: Iterable[_Point]) -> None:
        # TensorBoard's higher-level writers keep a thread and an open file for each run.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._writer.directory.verify_identity()
        wall_time = time.time()
        events = []
        if key not in self._paths:
            directory = self._get_run_directory(key)
            directory.mkdir(parents=True, exist_ok=True)
            self._paths[key] = directory / f"{_FILE_PREFIX}{time.time_ns()}"
            events.append(Event(wall_time=wall_time, file_version="brain.Event:2"))
        for tag, step, value in points:
            event = Event(wall_time=wall_time, step=step)
            event.summary.value.add(tag=tag, simple_value=value)
            events.append(event)
        with self._paths[key].open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def _get_run_directory(self, key: RunKey) -> Path:
        config, run = key
        label = re.sub(r"[^\w.=-]+", "_", self._configs[config].label)[:60].rstrip(".")
        return self._root / f"{config}_{label}" / f"run-{run}"


def _average_groups(prefix: str, rows: Array, steps: Array, groups: list[Array]) -> list[_Point]:
    """Return the mean return and length of each group of row indices, at its last step."""
    return [
        (f"{prefix}/{column}", int(steps[group[-1]]), float(rows[column][group].mean()))
        for group, column in itertools.product(groups, ("return", "steps"))
    ]


def _remove_event_files(directory: Path) -> None:
    """Delete only rlwire's event files. Other writers add a host name after the time."""
    for path in directory.glob(f"{_FILE_PREFIX}*"):
        if path.name.removeprefix(_FILE_PREFIX).isdecimal():
            path.unlink()
    with suppress(OSError):  # They may hold other files.
        directory.rmdir()
        directory.parent.rmdir()
