"""The progress bar, shown only on a terminal."""

import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, override

from rlwire.glue.arrays import Array
from rlwire.glue.interfaces import Closeable
from rlwire.glue.loop.events import ENDED_TRUNCATED
from rlwire.glue.loop.plan import Budget

_RECENT_EPISODE_COUNT = 100


class ProgressBar(Closeable):
    """Counts runs. An unfinished run counts as the fraction of its budget that it has used.

    Args:
        run_counts: The number of pending runs of each configuration.
        is_enabled: Whether to show the bar, if standard error is a terminal.
    """

    def __init__(self, run_counts: Mapping[int, int], is_enabled: bool) -> None:
        self._run_counts = run_counts
        self._budgets: dict[int, Budget] = {}
        self._progress = dict.fromkeys(run_counts, 0.0)
        self._ended_counts = dict.fromkeys(run_counts, 0)
        self._total_ended_count = 0
        self._recent_returns: dict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECENT_EPISODE_COUNT)
        )
        self._display: Any = None
        if is_enabled and sys.stderr and sys.stderr.isatty():
            self._start_display(sum(run_counts.values()))

    def set_budget(self, config: int, budget: Budget) -> None:
        """Set the effective budget of a configuration's runs, which depends on its task."""
        self._budgets[config] = budget

    def add_progress(self, config: int, steps: int = 0, episodes: int = 0, runs: int = 0) -> None:
        """Count `steps` taken, `episodes` ended and `runs` ended in a configuration."""
        if not (self._display and (budget := self._budgets.get(config))):
            return
        self._ended_counts[config] += runs
        self._total_ended_count += runs
        if self._ended_counts[config] == self._run_counts[config]:
            self.hide_returns(config)
        previous = self._progress[config]
        fraction = steps / budget.steps if budget.steps else episodes / budget.episodes
        progress = max(previous + fraction, self._ended_counts[config])
        self._progress[config] = min(progress, self._run_counts[config])
        self._display.update(
            self._task_id, advance=self._progress[config] - previous, ended=self._total_ended_count
        )

    def add_returns(self, config: int, rows: Array) -> None:
        """Show the recent mean return, including the complete episodes in `rows`."""
        if not self._display:
            return
        returns = rows["return"][rows["outcome"] <= ENDED_TRUNCATED]
        if not len(returns):
            return
        recent_returns = self._recent_returns[config]
        recent_returns.extend(returns[-_RECENT_EPISODE_COUNT:].tolist())
        # Configurations have different scales, so the bar follows one at a time.
        if config == min(self._recent_returns):
            text = f"recent return {sum(recent_returns) / len(recent_returns):.4g}"
            if len(self._run_counts) > 1:
                text += f" in configuration {config}"
            self._display.update(self._task_id, recent=text)

    def hide_returns(self, config: int) -> None:
        """Stop following a configuration that has ended."""
        self._recent_returns.pop(config, None)

    @override
    def close(self) -> None:
        if self._display:
            self._display.stop()

    def _start_display(self, total_run_count: int) -> None:
        from rich import console, progress

        self._display = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn(f"{{task.fields[ended]:,}} of {total_run_count:,} runs ended"),
            progress.TextColumn("{task.fields[recent]}"),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
            refresh_per_second=4,
        )
        self._task_id = self._display.add_task("", total=total_run_count, ended=0, recent="")
        self._display.start()
