"""Helpers for tests that read or write a results directory."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rlwire.experiment import load
from rlwire.experiment.storage.directories import lock_directory
from rlwire.experiment.storage.manifest import FORMAT, read_manifest
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.glue.loop.events import EPISODE, Metrics
from support import ROOT

FORMAT_1_DIRECTORY = ROOT / "tests/experiment/format-1"
FORMAT_2_DIRECTORY = ROOT / "tests/experiment/format-2"


def count_partial_episodes(directory):
    """Return the number of training episodes so far, including those that are only staged."""
    if not Path(directory, "experiment.json").exists():
        return 0
    return int(load(directory, partial=True).runs["episodes"].sum())


def edit_lines(path, change):
    """Replace the lines of the file `path` with `change(lines)`."""
    path.write_text("\n".join(change(path.read_text().splitlines())) + "\n")


def read_files(directory, pattern="**/*"):
    """Return the contents of the files that match `pattern`, by relative path."""
    paths = (path for path in Path(directory).glob(pattern) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def create_manifest(status="running", **settings):
    """Return a manifest with two configurations of three runs that save their agents."""
    stored = read_manifest(FORMAT_2_DIRECTORY)
    changed = stored.settings.model_copy(update={"runs": 3, "save_agents": True, **settings})
    return stored.model_copy(update={"format": FORMAT, "status": status, "settings": changed})


@contextmanager
def open_writer(directory):
    """Create and lock `directory`, and yield a writer that has not begun."""
    directory.mkdir(exist_ok=True)
    with lock_directory(directory) as locked, ResultsWriter(locked, create_manifest()) as writer:
        yield writer


def add_rows(writer, key, episodes, offset=0.5):
    """Add an episode and a metric for each index in `episodes`, with values `index + offset`."""
    config, run = key
    rows = [(run, episode, 10, episode + offset, episode / 4, 0) for episode in episodes]
    writer.add_episodes(config, np.array(rows, EPISODE), evaluation=False)
    steps = [10 * (episode + 1) for episode in episodes]
    values = [episode + offset for episode in episodes]
    writer.add_metrics(config, Metrics("loss.mean", steps, [run] * len(steps), values))


def finish_run(writer, key, episodes=(), offset=0.5, state=b"old"):
    """Add `episodes` as `add_rows` does, and finish the run with the saved agent `state`."""
    config, run = key
    add_rows(writer, key, episodes, offset)
    writer.add_state(config, run, state)
    writer.finish_runs(config, [run], [False])


def get_returns(directory, key, partial=False):
    """Return a run's training returns, as `load` gives them."""
    config, run = key
    rows = load(directory, partial=partial).episodes
    return rows["return"][(rows["config"] == config) & (rows["run"] == run)].tolist()
