"""Results directories whose rows a test specifies, written by the real writer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import rlwire.experiment
from rlwire.experiment.config.records import ComponentRecord, Config, TaskRecord
from rlwire.experiment.config.validation import BudgetSettings, Settings
from rlwire.experiment.storage.directories import lock_directory
from rlwire.experiment.storage.manifest import Manifest
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.glue import __version__
from rlwire.glue.loop.events import EPISODE, OUTCOMES, Metrics


class _Episode(NamedTuple):
    episode_return: float
    steps: int = 1
    outcome: str = "terminated"


class _ConfigRows(NamedTuple):
    runs: Sequence
    metrics: Sequence
    evaluations: Sequence


class SimulatedResults:
    """Call `add` for each configuration, then `save`. The components cannot be replayed."""

    def __init__(self, directory, **settings):
        self.directory = directory
        self.settings = settings
        self.configs = []
        self._config_rows = []

    def add(
        self, agent, runs, swept=None, env="task", steps=None, metrics=(), evaluations=(), **changes
    ):
        """Add a configuration, and return `self`.

        Args:
            agent: The agent's label.
            runs: A list of episodes for each run, which may end with "failed" or "partial". An
                episode is a return, `(return, steps)` or `(return, steps, outcome)`.
            swept: The values of the agent's swept options.
            env: The environment's label.
            steps: The step budget. By default, the budget is the episodes of the longest run.
            metrics: Tuples of `(name, step, the value of each run)`.
            evaluations: Tuples of `(run, training episodes, training steps, return)`.
            **changes: Other fields of the `Config`.
        """
        episode_count = max(map(len, runs), default=1)
        config = Config(
            config=len(self.configs),
            label=agent,
            swept={f"agent.{key}": value for key, value in (swept or {}).items()},
            agent=ComponentRecord(spec="cmd:false", label=agent, name=agent),
            environment=ComponentRecord(spec="cmd:false", label=env, name=env, options={}),
            budget=BudgetSettings(steps=steps) if steps else BudgetSettings(episodes=episode_count),
            task=TaskRecord(observations="", actions="", discount=1, continuing=False),
        )
        self.configs.append(config.model_copy(update=changes))
        self._config_rows.append(_ConfigRows(runs, metrics, evaluations))
        return self

    def save(self):
        """Write the directory, and return its `Results`."""
        run_count = max(len(rows.runs) for rows in self._config_rows)
        settings = Settings(**{"runs": run_count} | self.settings)
        manifest = Manifest(
            created="2027-01-01",
            versions={"rlwire": __version__},
            settings=settings,
            configs=self.configs,
        )
        self.directory.mkdir()
        with lock_directory(self.directory) as locked, ResultsWriter(locked, manifest) as writer:
            writer.begin(manifest)
            for config, rows in enumerate(self._config_rows):
                _write_config(writer, config, *rows)
            if len(writer.finished) == len(self.configs) * settings.runs:
                writer.save_manifest(manifest.model_copy(update={"status": "finished"}))
        return rlwire.experiment.load(self.directory)


def _write_config(writer, config, runs, metrics, evaluations):
    rows = np.array(
        [
            _build_row(run, index, episode)
            for run, episodes in enumerate(runs)
            for index, episode in enumerate(episodes)
            if not isinstance(episode, str)
        ],
        EPISODE,
    )
    writer.add_episodes(config, rows[np.argsort(rows["episode"], kind="stable")], False)
    for name, step, values in metrics:
        writer.add_metrics(config, Metrics(name, [step] * len(values), range(len(values)), values))
    for run, episode_count, step_count, episode_return in evaluations:
        evaluation_rows = np.array([_build_row(run, episode_count, episode_return)], EPISODE)
        writer.add_episodes(config, evaluation_rows, True, [step_count])
    unfinished_statuses = {
        run: episodes[-1]
        for run, episodes in enumerate(runs)
        if episodes and isinstance(episodes[-1], str)
    }
    diverged_runs = set(rows["run"][rows["outcome"] == OUTCOMES.index("diverged")].tolist())
    finished_runs = [run for run in range(len(runs)) if run not in unfinished_statuses]
    writer.finish_runs(config, finished_runs, [run in diverged_runs for run in finished_runs])
    for run, status in unfinished_statuses.items():
        if status == "failed":
            details = {"episode": len(runs[run]) - 1, "cause": "it raised KeyError"}
            writer.fail_run(config, run, details)


def _build_row(run, index, episode):
    fields = episode if isinstance(episode, tuple) else (episode,)
    episode_return, steps, outcome = _Episode(*fields)
    return run, index, steps, episode_return, episode_return / 2, OUTCOMES.index(outcome)
