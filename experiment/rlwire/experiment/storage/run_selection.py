"""Chooses the configuration and the run whose saved agent is used."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeIs

import numpy as np

from rlwire.experiment.storage.manifest import Manifest
from rlwire.experiment.storage.tables import EPISODES, METRICS, Table
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.errors import OptionError

BEST = "best"
_FINAL_EPISODE_SHARE = 0.1
_PREDICTION_METRIC = "value_error"
_UNSCORED_OUTCOMES = ("abandoned", "diverged")  # Such an episode's return is incomplete.


class StoredRuns(Protocol):
    """The members of `Results` with which a saved agent is chosen and read."""

    folder: Path
    manifest: Manifest

    @property
    def runs(self) -> Array:
        """Each run's outcome and its counts of rows."""

    @property
    def evaluation(self) -> Array:
        """The greedy episodes."""

    def read_chunks(self, table: Table, without: Collection[str] = ()) -> Iterator[Array]:
        """Yield `table` in chunks, without the columns in `without`."""

    def get_run_indices(self, rows: Array) -> Array:
        """Return the index in `runs` of each row's run."""

    def state(self, run: int, config: int = 0) -> bytes:
        """Return a run's saved state."""

    def read_normalization(self, run: int, config: int = 0) -> bytes:
        """Return the normalization statistics that were saved with that state."""


class Selection(NamedTuple):
    """A run. If it was chosen as the best, `reason` gives the measure and its score."""

    config: int
    run: int
    reason: str = ""


class _Scores(NamedTuple):
    measure: str
    values: Floats  # For each row of `Results.runs`. NaN if the run has none.
    sign: int = 1  # -1 if lower values are better.


def select_run(results: StoredRuns, config: object, run: object) -> Selection:
    """Return the run that the arguments `config` and `run` of `Results.load_agent` name."""
    if not results.manifest.settings.save_agents:
        raise OptionError(f"{results.folder} has no saved agents. Train with --save-agents.")
    config_index = _select_config(results, config)
    if run == BEST:
        return _select_best_run(results, config_index)
    run_count = results.manifest.settings.runs
    if not (_is_integer(run) and 0 <= run < run_count):
        raise OptionError(
            f"{results.folder} has no saved agent for run {run!s:.80}. Expected best, or 0 to "
            f"{run_count - 1}."
        )
    return Selection(config_index, int(run))


def _is_integer(value: object) -> TypeIs[int | np.integer]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _select_config(results: StoredRuns, config: object) -> int:
    configs = results.manifest.configs
    if config in (None, BEST) and len(configs) == 1:
        return 0
    if config == BEST:
        return _select_best_config(results)
    if _is_integer(config):
        matches = [each for each in configs if each.config == config]
    else:
        matches = [each for each in configs if config in (each.label, each.agent.label)]
    if len(matches) == 1:
        return matches[0].config
    choices = ", ".join(f"{each.config} ({each.label})" for each in matches or configs)
    if config is None:
        problem = f"{results.folder} has {len(configs):,} configurations"
    else:
        problem = f"config={config!s:.80} matches {len(matches):,} configurations"
    raise OptionError(f"{problem}. Set config to best, or to one of: {choices:.400}.")


def _select_best_config(results: StoredRuns) -> int:
    """Compare the means over runs. A configuration with a diverged or failed run ranks lower."""
    environments = {
        (config.environment.spec, *sorted(config.environment.given.items()))
        for config in results.manifest.configs
    }
    if len(environments) > 1:
        raise OptionError(
            f"config=best needs one environment, but {results.folder} has {len(environments):,}. "
            "Set config to an index or a label."
        )
    scores = _compute_scores(results, 0)
    values = scores.sign * scores.values
    has_score = np.isfinite(values) & (results.runs["outcome"] == "finished")
    values = np.where(has_score, values, values[has_score].min(initial=math.inf))
    config_count = len(results.manifest.configs)
    totals = np.bincount(results.runs["config"], values, config_count)
    run_counts = np.bincount(results.runs["config"], minlength=config_count)
    scored_counts = np.bincount(results.runs["config"], has_score, config_count)
    return int(np.where(scored_counts, totals / np.maximum(run_counts, 1), -math.inf).argmax())


def _select_best_run(results: StoredRuns, config: int) -> Selection:
    runs = results.runs
    candidates = np.flatnonzero((runs["config"] == config) & (runs["outcome"] == "finished"))
    if not len(candidates):
        raise OptionError(
            f"{results.folder} has no saved agent for {results.manifest.configs[config].label}, "
            "since none of its runs finished."
        )
    if len(candidates) == 1:
        return Selection(config, int(runs["run"][candidates[0]]))
    scores = _compute_scores(results, config)
    values = scores.values[candidates]
    if np.isnan(values).all():
        raise OptionError(f"{results.folder} has no scores to choose the best run by. Set run.")
    best = int(np.nanargmax(scores.sign * values))
    reason = f"the best of {len(candidates):,} by {scores.measure} ({values[best]:.4g})"
    return Selection(config, int(runs["run"][candidates[best]]), reason)


def _compute_scores(results: StoredRuns, config: int) -> _Scores:
    """Score every run by the measure that suits the configuration `config`."""
    runs = results.runs
    is_in_config = runs["config"] == config
    errors = _read_final_prediction_errors(results)
    if not np.isnan(errors[is_in_config]).all():
        return _Scores(f"final {_PREDICTION_METRIC}", errors, -1)
    if runs["evaluation"][is_in_config].any():
        return _Scores("mean return in the final evaluation", _read_evaluation_returns(results))
    return _Scores("mean return in the last tenth of training", _read_training_returns(results))


def _read_final_prediction_errors(results: StoredRuns) -> Floats:
    errors = np.full(len(results.runs), math.nan)
    for chunk in results.read_chunks(METRICS):
        rows = np.sort(chunk[chunk["name"] == _PREDICTION_METRIC], order="step")
        errors[results.get_run_indices(rows)] = rows["value"]
    return errors


def _read_evaluation_returns(results: StoredRuns) -> Floats:
    rows = results.evaluation
    indices = results.get_run_indices(rows)
    final_steps = np.zeros(len(results.runs), np.int64)
    np.maximum.at(final_steps, indices, rows["trained_steps"])
    means = _RunMeans(results)
    means.add_returns(rows[rows["trained_steps"] == final_steps[indices]])
    return means.compute_means()


def _read_training_returns(results: StoredRuns) -> Floats:
    episode_counts = results.runs["episodes"]
    # At least two are read, since the budget may have truncated the last one.
    first_episodes = episode_counts - np.maximum(np.ceil(_FINAL_EPISODE_SHARE * episode_counts), 2)
    means = _RunMeans(results)
    for chunk in results.read_chunks(EPISODES, ("steps", "discounted_return")):
        indices = results.get_run_indices(chunk)
        is_complete = (chunk["outcome"] != "budget") | (episode_counts[indices] == 1)
        is_final = chunk["episode"] >= first_episodes[indices]
        means.add_returns(chunk[is_complete & is_final])
    return means.compute_means()


class _RunMeans:
    """The mean return of each run, over the rows that are added."""

    def __init__(self, results: StoredRuns) -> None:
        self._results = results
        self._totals = np.zeros(len(results.runs))
        self._counts = np.zeros(len(results.runs))

    def add_returns(self, rows: Array) -> None:
        rows = rows[~np.isin(rows["outcome"], _UNSCORED_OUTCOMES)]
        indices = self._results.get_run_indices(rows)
        np.add.at(self._totals, indices, rows["return"])
        np.add.at(self._counts, indices, 1)

    def compute_means(self) -> Floats:
        return self._totals / np.where(self._counts, self._counts, math.nan)
