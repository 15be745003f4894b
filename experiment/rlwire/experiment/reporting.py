"""The Python call behind `rlwire report`: the analysis, with replays of the trained agents."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rlwire.analysis.options import ReportOptions
from rlwire.analysis.report.build import Report, write_report
from rlwire.experiment.config.validation import ExecutionOptions
from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.replay.replayer import Replayer
from rlwire.experiment.storage.results import Results
from rlwire.glue.options import validate

_SERVER_WAIT_SECONDS = 2  # A server that is down only costs the report its replay.


def report(
    *folders: str | os.PathLike[str] | Results,
    out: str | os.PathLike[str] | None = None,
    only: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    player: str | None = None,
    by: str | None = None,
    better: Literal["higher", "lower"] | None = None,
    late: bool = False,
    axis: Literal["episode", "step"] | None = None,
    smooth: int | None = None,
    labels: Mapping[str, str] | None = None,
    normalise: Mapping[str, tuple[float, float]] | None = None,
    style: str | Path | dict[str, Any] | None = None,
    replay: bool = True,
    trust: bool = False,
    token_file: Path | None = None,
    tls_ca: Path | None = None,
) -> Report:
    """Compare the configurations of results directories, and write a page, figures and tables.

    Args:
        *folders: Results directories, or what `run` and `load` return.
        out: The output directory. The default is `report` in the results directory, or in the
            working directory if there are several.
        only: Keep only the configurations that match one of these patterns. A pattern names an
            agent, an environment, a configuration or a swept value such as "alpha=0.1", and may
            contain the wildcards `*` and `?`.
        exclude: Omit the configurations that match one of these patterns.
        player: In a game, rank only this player's agents. The default is each player in turn.
        by: The measure that ranks, such as "evaluation" or the name of a logged metric.
        better: Whether higher or lower is better in it.
        late: Score the last fifth of each run, not all of it.
        axis: The curves' x-axis. The default is the budget's unit.
        smooth: The episodes or steps in each point of a curve. The default suits the noise.
        labels: What to print for an agent, an environment, a swept option or a measure.
        normalise: For each task, the scores that count as 0 and as 1 across tasks.
        style: A Matplotlib style: its name, its file or a dict.
        replay: Whether to draw value surfaces, policies and videos.
        trust: For those, run the code and connect to the addresses that another user's
            directory names.
        token_file: The file that contains the token for those addresses.
        tls_ca: Trust servers there that have this certificate.

    Returns:
        A `Report`: its `text`, the path of its `page`, and the `findings` and `across_tasks`
        behind them. It prints as its text, and a notebook shows its page.

    Raises:
        OptionError: If a directory is damaged, a name is unknown, or `out` holds other files.

    Examples:
        >>> print(report("results/sweep", labels={"sarsa": "Sarsa(λ)"}))  # doctest: +SKIP
    """
    values = {
        "only": only,
        "exclude": exclude,
        "player": player,
        "by": by,
        "better": better,
        "late": late,
        "axis": axis,
        "smooth": smooth,
        "style": style,
        "labels": labels or {},
        "normalise": normalise or {},
    }
    options = validate(ReportOptions, values, "report")
    connection = {"token_file": token_file, "tls_ca": tls_ca, "wait": _SERVER_WAIT_SECONDS}
    client_options = validate(ExecutionOptions, connection, "report").read_client_options()
    with Replayer(LaunchOptions(client_options), trust) as replayer:
        return write_report(folders, out, options, replayer.start_replay if replay else None)
