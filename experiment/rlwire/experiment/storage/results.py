"""Reads a results directory."""

import html
import os
import pkgutil
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, ValidationError

from rlwire.experiment.config.records import Config
from rlwire.experiment.storage import ordering, tables
from rlwire.experiment.storage.dataframes import build_dataframe
from rlwire.experiment.storage.directories import resolve_committed_path
from rlwire.experiment.storage.held_out_directories import find_latest_directory
from rlwire.experiment.storage.journal import StagedLines, read_journal
from rlwire.experiment.storage.manifest import MANIFEST, Manifest, read_manifest
from rlwire.experiment.storage.ordering import encode_run_keys, merge_chunks
from rlwire.experiment.storage.table_file import TableFile
from rlwire.experiment.storage.tables import (
    EPISODES,
    EVALUATION,
    METRICS,
    PLAYER_EVALUATION,
    PLAYERS,
    ROW_TABLES,
    RUNS,
    RunKey,
    Table,
)
from rlwire.experiment.storage.transitions import MAX_HEADER_BYTES
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError, format_suggestion

if TYPE_CHECKING:
    from rlwire.agents.frozen.agent import FrozenAgent

_MAX_CONFIGS_IN_HTML = 50
# Imported by name, because it defines a subclass of `Results`.
_PLAYER_MODULE = "rlwire.experiment.storage.player_results"


class Failure(BaseModel):
    """Why a run failed. `seed` is the experiment's, and `episode` is None if it is not known."""

    config: int
    run: int
    seed: int | None = None
    episode: int | None = None
    cause: str
    traceback: str = ""


class Results:
    """The runs in a results directory, as `run`, `run_study`, `resume` and `load` return them.

    The tables are `runs`, `episodes`, `evaluation` and `metrics`. Each is a structured array,
    sorted by configuration, run and time, which `pandas.DataFrame` takes as it is. It is read
    when it is first used, and a damaged one raises an `OptionError` that names the cause.

    Attributes:
        folder: The results directory.
        manifest: All that experiment.json holds, such as the `settings` and the `status`.
        partial: Whether unfinished and failed runs have rows too. If not, only runs that
            finished or diverged have.
        player: The player whose results these are, if they come from `select_player`.

    Examples:
        >>> results = load("results/sweep")  # doctest: +SKIP
        >>> pandas.DataFrame(results.episodes).groupby("config")["steps"].max()  # doctest: +SKIP
    """

    def __init__(self, folder: Path, manifest: Manifest, partial: bool = False) -> None:
        self.folder = folder
        self.manifest = manifest
        self.partial = partial
        self.player: str | None = None
        self._root = folder.absolute()  # The working directory may change before a table is read.
        self._staged: dict[Table, dict[RunKey, StagedLines]] = {}

    def __repr__(self) -> str:
        return f"<Results in {self.folder}: {self.manifest.status}, {len(self.runs):,} runs>"

    def _repr_html_(self) -> str:
        """Return a table of each configuration's runs by outcome, for a notebook."""
        counts = Counter(self.runs[["config", "outcome"]].tolist())
        outcomes = [name for name in (*RUNS.outcomes, "partial") if name in self.runs["outcome"]]
        rows: list[list[object]] = [["config", "label", *outcomes]]
        rows += [
            [config.config, config.label, *(counts[config.config, name] for name in outcomes)]
            for config in self.configs[:_MAX_CONFIGS_IN_HTML]
        ]
        if omitted_count := len(self.configs[_MAX_CONFIGS_IN_HTML:]):
            rows.append(["", f"and {omitted_count:,} more"])
        html_rows = ("".join(f"<td>{html.escape(str(cell))}</td>" for cell in row) for row in rows)
        body = "".join(f"<tr>{row}</tr>" for row in html_rows)
        return f"<table><caption>{html.escape(repr(self)[1:-1])}</caption>{body}</table>"

    @property
    def configs(self) -> list[Config]:
        """Each configuration's `label`, `agent`, `environment`, `budget` and `swept` options."""
        return self.manifest.configs

    @cached_property
    def runs(self) -> Array:
        """Each run's outcome (finished, diverged, failed or partial) and its counts of rows."""
        if self.partial:  # This is read first, so a row that is committed meanwhile is not missed.
            self._staged = read_journal(self._root)
        runs = merge_chunks(RUNS.dtype, list(self._read_table(RUNS)), "run")
        self._validate_runs(runs)
        if self.partial:
            return self._add_partial_runs(runs)
        for table in ROW_TABLES:
            runs[table.name][runs["outcome"] == "failed"] = 0
        return runs

    @cached_property
    def episodes(self) -> Array:
        """The training episodes, with the columns of `episodes.csv`."""
        return merge_chunks(EPISODES.dtype, list(self.read_chunks(EPISODES)), "episode")

    @cached_property
    def evaluation(self) -> Array:
        """The greedy episodes, with the columns of `evaluation.csv`."""
        return merge_chunks(EVALUATION.dtype, list(self.read_chunks(EVALUATION)), "trained_steps")

    @cached_property
    def metrics(self) -> Array:
        """The logged numbers, with the columns of `metrics.csv`."""
        return merge_chunks(METRICS.dtype, list(self.read_chunks(METRICS)), "step")

    @cached_property
    def players(self) -> Array:
        """Each player's part in a game's training episodes, with the columns of `players.csv`."""
        return merge_chunks(PLAYERS.dtype, list(self.read_chunks(PLAYERS)), "episode")

    @cached_property
    def player_evaluation(self) -> Array:
        """The same for its greedy episodes, with the columns of `player_evaluation.csv`."""
        chunks = list(self.read_chunks(PLAYER_EVALUATION))
        return merge_chunks(PLAYER_EVALUATION.dtype, chunks, "trained_steps")

    def select_player(self, player: str) -> Results:
        """Return a game's results for one player, in the form of single-agent results.

        Args:
            player: The player whose agent, returns, metrics and saved states they hold.

        Examples:
            >>> load("results/game").select_player("player_2").episodes["return"]  # doctest: +SKIP
        """
        results: Results = pkgutil.resolve_name(f"{_PLAYER_MODULE}:select_player")(self, player)
        return results

    @cached_property
    def failures(self) -> list[Failure]:
        """Each failed run's episode, cause and traceback."""
        keys = self.runs[self.runs["outcome"] == "failed"][["config", "run"]].tolist()
        return [self._read_failure(config, run) for config, run in keys]

    @property
    def held_out(self) -> Results | None:
        """The latest evaluation on the study's held-out environments, if there is one."""
        directory = find_latest_directory(self._root)
        return load(self.folder / directory.name) if directory else None

    def to_dataframe(self, table: str = "episodes") -> Any:
        """Return a table as a pandas DataFrame, with columns that describe the configurations.

        Args:
            table: "episodes", "evaluation", "metrics" or "runs".

        Returns:
            The table's own columns, with `label`, `agent` and `environment`. Each option that is
                set in any configuration has a column of effective values, such as `agent.alpha`.

        Examples:
            >>> results.to_dataframe().groupby("agent.alpha")["return"].mean()  # doctest: +SKIP
        """
        names = [each.name for each in (*ROW_TABLES, RUNS)]
        if table not in names:
            raise OptionError(f"there is no table {table!r:.80}. {format_suggestion(table, names)}")
        return build_dataframe(getattr(self, table), self.configs)

    def read_chunks(self, table: Table, without: Collection[str] = ()) -> Iterator[Array]:
        """Yield `table` in chunks, without the columns in `without`.

        Each run's training episodes are yielded in ascending order.
        """
        chunks = self._read_selected_rows(table, without)
        if table is EPISODES:
            path = self.folder / table.file_name
            return ordering.sort_episode_chunks(chunks, self.get_run_indices, len(self.runs), path)
        if table is EVALUATION and "trained_steps" not in without:
            return map(self._fill_trained_steps, chunks)
        return chunks

    def get_run_indices(self, rows: Array) -> Array:
        """Return the index in `runs` of each row's run."""
        return np.searchsorted(self._run_codes[:-1], encode_run_keys(rows))

    def load_agent(
        self,
        config: int | str | None = None,
        run: int | str = "best",
        *,
        player: str | None = None,
        agent: Any = None,
        normalize: bool = True,
        trust: bool = False,
    ) -> FrozenAgent:
        """Return an agent that `--save-agents` stored, frozen. It needs no environment.

        Args:
            config: A configuration's index or label, or "best". It is needed if there are several.
            run: A run's index, or "best" for the highest mean return in the final evaluation, or
                else in the last tenth of training. That score is biased upwards by the choice.
            player: In a game, the player whose agent it is. It is needed if several have one.
            agent: The class of a Python agent, or its `file.py:Name`, if its code has moved.
            normalize: Whether it takes raw observations and applies the saved statistics.
            trust: Whether to run the code that another user's directory names.

        Examples:
            >>> action = load("results/trained").load_agent().act([-0.5, 0.0])  # doctest: +SKIP
        """
        from rlwire.experiment.storage.run_selection import select_run
        from rlwire.experiment.storage.saved_agents import SavedAgent

        results = pkgutil.resolve_name(f"{_PLAYER_MODULE}:select_saved_player")(self, player)
        selection = select_run(results, config, run)
        saved_agent = SavedAgent.from_results(results, selection, agent, trust, "trust=True")
        return saved_agent.load_agent(normalize)

    def state(self, run: int, config: int = 0) -> bytes:
        """Return the agent that `--save-agents` stored for a run.

        Args:
            run: The run's index, from 0.
            config: Its configuration's index, from 0.

        Returns:
            The bytes that `Stepper.set_state` takes.

        Examples:
            >>> stepper.set_state(load("results/trained").state(0))  # doctest: +SKIP
        """
        path = self._resolve_path(tables.get_state_path(self._root, config, run))
        if not path.is_file():
            raise OptionError(
                f"{self.folder} has no saved agent for run {run} of configuration {config}. "
                "Agents are saved by --save-agents, for runs that finish."
            )
        return path.read_bytes()

    def read_normalization(self, run: int, config: int = 0) -> bytes:
        """Return the normalization statistics that were saved with a run's agent.

        Args:
            run: The run's index, from 0.
            config: Its configuration's index, from 0.

        Returns:
            The statistics of the run's environment, or no bytes if it had none.
        """
        path = self._resolve_path(tables.get_normalization_path(self._root, config, run))
        return path.read_bytes() if path.is_file() else b""

    def transitions(self, run: int, config: int = 0) -> Array:
        """Return the steps that `--record` stored for a run, memory-mapped.

        Args:
            run: The run's index, from 0.
            config: Its configuration's index, from 0.

        Returns:
            Records of `observation`, `action`, `reward`, `next_observation`, `terminated` and
                `truncated`. A composite space has a field for each part, such as `observation.arm`.

        Examples:
            >>> rewards = load("results/recorded").transitions(0)["reward"]  # doctest: +SKIP
        """
        path = self._resolve_path(tables.get_transitions_path(self._root, config, run))
        if not path.is_file():
            raise OptionError(f"{self.folder} has no transitions of run {run}. Use --record.")
        try:
            records: Array = np.load(path, mmap_mode="r", max_header_size=MAX_HEADER_BYTES)
        except ValueError, EOFError:
            raise OptionError(f"{path} is damaged, or was not copied whole.") from None
        return records

    @cached_property
    def _run_codes(self) -> Array:
        return np.append(encode_run_keys(self.runs), -1)  # A row past the last run matches nothing.

    def _resolve_path(self, path: Path) -> Path:
        return resolve_committed_path(self._root, path)

    def _read_table(self, table: Table, without: Collection[str] = ()) -> Iterator[Array]:
        status = self.manifest.status
        # Before format 3, an interrupted writer could leave an incomplete last line.
        may_be_truncated = status == "running" or (
            status == "interrupted" and self.manifest.format < 3
        )
        path = self._resolve_path(self._root / table.file_name)
        return TableFile(table, path, includes_tail=not may_be_truncated).read_chunks(without)

    def _read_selected_rows(self, table: Table, without: Collection[str]) -> Iterator[Array]:
        """Yield the rows that `runs` counts, and check that no finished run lacks any."""
        expected_counts = self.runs[table.name]
        actual_counts = np.zeros_like(expected_counts)
        is_finished = np.isin(self.runs["outcome"], ("finished", "diverged"))
        is_selected = np.append(is_finished | self.partial, False)
        for chunk in self._read_table(table, without):
            indices = self.get_run_indices(chunk)
            mask = (self._run_codes[indices] == encode_run_keys(chunk)) & is_selected[indices]
            if not mask.all():
                chunk = chunk[mask]
                indices = indices[mask]
            if self.partial:  # A run in progress may have gained rows since `runs` counted them.
                row_numbers = actual_counts[indices] + ordering.count_earlier_duplicates(indices)
                chunk = chunk[(row_numbers < expected_counts[indices]) | is_finished[indices]]
            np.add.at(actual_counts, indices, 1)
            yield chunk
        yield from self._read_staged_rows(table, without, actual_counts)
        for index in np.flatnonzero(is_finished & (actual_counts != expected_counts)):
            config, run = self.runs[["config", "run"]][index].tolist()
            advice = f"To restore the missing rows: rlwire resume {self.folder}"
            if actual_counts[index] > expected_counts[index]:
                advice = "Remove the extra rows."
            raise OptionError(
                f"{self.folder / table.file_name} has {actual_counts[index]:,} rows for run {run} "
                f"of configuration {config}, but {expected_counts[index]:,} were written. {advice}"
            )

    def _read_staged_rows(
        self, table: Table, without: Collection[str], committed_counts: Array
    ) -> Iterator[Array]:
        columns = [name for name in table.columns if name not in without]
        for index in np.flatnonzero(self.runs["outcome"] == "partial") if self.partial else ():
            staged = self._staged[table].get(self.runs[["config", "run"]][index].tolist())
            if staged and (lines := staged.get_lines_from(committed_counts[index])):
                try:
                    yield table.parse_lines(lines, columns)
                except ValueError:
                    raise OptionError(
                        f"{self.folder} has invalid staged rows for {table.file_name}. "
                        f"To replace them: rlwire resume {self.folder}"
                    ) from None

    def _validate_runs(self, runs: Array) -> None:
        path = self.folder / RUNS.file_name
        runs_per_config = self.manifest.settings.runs
        is_known = (runs["config"] < len(self.configs)) & (runs["run"] < runs_per_config)
        is_repeated = np.diff(encode_run_keys(runs), prepend=-1) == 0
        for config, run in runs[["config", "run"]][~is_known | is_repeated].tolist():
            raise OptionError(
                f"{path} is damaged: run {run} of configuration {config} is listed twice, or is "
                f"not in {MANIFEST}."
            )
        expected_count = len(self.configs) * runs_per_config
        if self.manifest.status == "finished" and len(runs) < expected_count:
            raise OptionError(
                f"{path} lists {len(runs):,} runs, but {expected_count:,} ended. "
                f"To restore the missing runs: rlwire resume {self.folder}"
            )

    def _add_partial_runs(self, listed_runs: Array) -> Array:
        """Return `listed_runs` with the runs that have committed or staged rows but no outcome."""
        listed_codes = encode_run_keys(listed_runs)
        listed_keys = set(listed_runs[["config", "run"]].tolist())
        counts_by_table: list[Counter[RunKey]] = []
        for table in ROW_TABLES:
            counts: Counter[RunKey] = Counter()
            for chunk in self._read_table(table, table.columns[2:]):
                counts.update(chunk[~np.isin(encode_run_keys(chunk), listed_codes)].tolist())
            for key, staged in self._staged[table].items():
                if key not in listed_keys and (lines := staged.get_lines_from(counts[key])):
                    counts[key] += len(lines)
            counts_by_table.append(counts)
        rows = [
            (config, run, "partial", *(counts[config, run] for counts in counts_by_table))
            for config, run in set().union(*counts_by_table)
            if config < len(self.configs)
        ]
        return merge_chunks(RUNS.dtype, [listed_runs, np.array(rows, RUNS.dtype)], "run")

    def _fill_trained_steps(self, rows: Array) -> Array:
        """Compute `trained_steps` from the training episodes where it was not recorded."""
        if (is_unknown := rows["trained_steps"] < 0).any():
            steps = self._cumulative_steps
            run_starts = np.cumsum(self.runs["episodes"]) - self.runs["episodes"]
            starts = run_starts[self.get_run_indices(rows[is_unknown])]
            ends = np.minimum(starts + rows["episode"][is_unknown], len(steps) - 1)
            rows["trained_steps"][is_unknown] = steps[ends] - steps[starts]
        return rows

    @cached_property
    def _cumulative_steps(self) -> Array:
        """The steps before each training episode, with all runs concatenated."""
        episode_counts = self.runs["episodes"]
        run_starts = np.cumsum(episode_counts) - episode_counts
        steps = np.zeros(episode_counts.sum() + 1, np.int64)
        for chunk in self.read_chunks(EPISODES, ("return", "discounted_return", "outcome")):
            steps[run_starts[self.get_run_indices(chunk)] + chunk["episode"] + 1] = chunk["steps"]
        return np.cumsum(steps, out=steps)

    def _read_failure(self, config: int, run: int) -> Failure:
        path = tables.get_failure_path(self._root, config, run)
        try:
            return Failure.model_validate_json(path.read_bytes())
        except OSError, ValidationError:
            return Failure(config=config, run=run, cause=f"{path} is missing or damaged.")


def load(folder: str | os.PathLike[str], *, partial: bool = False) -> Results:
    """Open a results directory, even one that is being written.

    Args:
        folder: The directory that `--out` named.
        partial: Also return the rows so far of runs that are in progress, were interrupted or
            failed. `Results.runs` says which runs those are.

    Returns:
        The directory's runs. Each table is read when it is first used.

    Examples:
        >>> returns = load("results/sweep").episodes["return"]  # doctest: +SKIP
    """
    path = Path(folder).expanduser()
    manifest_path = resolve_committed_path(path, path / MANIFEST)
    return Results(path, read_manifest(manifest_path.parent), partial)
