"""`rlwire report`."""

import gc
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from rlwire.cli.flags import flag, with_flags
from rlwire.glue.errors import OptionError


@with_flags("token_file", "tls_ca")
def write_report(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", show_default=False)],
    out: Annotated[
        Path | None,
        flag(
            metavar="DIR",
            help="The output directory. [default: DIR/report, or ./report for several]",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        flag(metavar="PATTERN", help="Keep only these agents, environments or swept values."),
    ] = None,
    exclude: Annotated[
        list[str] | None, flag(metavar="PATTERN", help="Omit these. Repeat either flag for more.")
    ] = None,
    player: Annotated[
        str | None,
        flag(metavar="NAME", help="In a game, rank only this player's agents. [default: each]"),
    ] = None,
    by: Annotated[
        str | None,
        flag(
            metavar="MEASURE",
            help="Rank by return, steps, evaluation or a logged metric. [default: by the task]",
        ),
    ] = None,
    better: Annotated[
        str | None,
        flag(metavar="higher|lower", help="The better direction. [default: by the measure]"),
    ] = None,
    late: Annotated[bool, flag("--late", help="Score only the last fifth of each run.")] = False,
    axis: Annotated[
        str | None,
        flag(metavar="episode|step", help="The curves' x-axis. [default: the budget's unit]"),
    ] = None,
    smooth: Annotated[
        int | None,
        flag(metavar="N", help="Episodes or steps in each point. [default: by the noise]"),
    ] = None,
    label: Annotated[
        list[str] | None,
        flag(metavar="NAME=TEXT", help="Print TEXT for an agent, task, option or measure."),
    ] = None,
    normalise: Annotated[
        list[str] | None,
        flag(metavar="TASK=ZERO,ONE", help="The scores that count as 0 and 1 across tasks."),
    ] = None,
    style: Annotated[str | None, flag(metavar="NAME|FILE", help="A Matplotlib style.")] = None,
    no_replay: Annotated[
        bool, flag("--no-replay", help="Omit value surfaces, policies and videos.")
    ] = False,
    trust: Annotated[
        bool, flag("--trust", help="For those, run the code that another user's DIR names.")
    ] = False,
    **settings: Any,
) -> None:
    """Rank configurations, and write a page of curves and comparisons."""
    from rlwire import experiment
    from rlwire.analysis.plots.renderer import fork_renderer

    for variable in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # Gymnasium renders with pygame.
        os.environ.setdefault(variable, "dummy")
    settings |= {"better": better, "axis": axis}  # `report` validates their choices.
    with fork_renderer():
        report = experiment.report(
            *directories,
            out=out,
            only=only or (),
            exclude=exclude or (),
            player=player,
            by=by,
            late=late,
            smooth=smooth,
            labels=dict(map(_parse_label, label or ())),
            normalise=dict(map(_parse_task_scale, normalise or ())),
            style=style,
            replay=not no_replay,
            trust=trust,
            **settings,
        )
    print(report)
    gc.freeze()  # Python's shutdown would search all the libraries' objects for garbage.


def _parse_label(assignment: str) -> tuple[str, str]:
    name, separator, text = assignment.partition("=")
    if not separator:
        raise OptionError(f"got --label {assignment!r:.80}, expected --label NAME=TEXT.")
    return name, text


def _parse_task_scale(assignment: str) -> tuple[str, tuple[float, float]]:
    task, _, scores = assignment.rpartition("=")  # A task's name contains its swept options.
    try:
        zero_score, one_score = map(float, scores.split(","))
    except ValueError:
        raise OptionError(
            f"got --normalise {assignment!r:.80}, expected --normalise TASK=ZERO,ONE."
        ) from None
    return task, (zero_score, one_score)
