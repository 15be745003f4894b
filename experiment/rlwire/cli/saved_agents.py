"""The flags with which `rlwire export` and `rlwire serve` choose a saved agent."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlwire.cli.flags import flag

if TYPE_CHECKING:
    from rlwire.agents.frozen.agent import FrozenAgent

Directory = Annotated[Path, typer.Argument(metavar="DIR", show_default=False)]
Config = Annotated[
    str | None,
    flag(metavar="N|LABEL|best", help="The configuration, if DIR has several."),
]
Run = Annotated[
    str, flag(metavar="N|best", help="The run whose saved agent is used. [default: best]")
]
Player = Annotated[
    str | None, flag(metavar="NAME", help="In a game, the player, if several have a saved agent.")
]
Normalize = Annotated[
    bool,
    flag(
        "--normalize/--no-normalize",
        help="Take raw observations, and apply the saved statistics. [default: normalize]",
    ),
]
Trust = Annotated[bool, flag("--trust", help="Run the code that another user's DIR names.")]


def load_frozen_agent(
    directory: Path,
    config: str | None,
    run: str,
    normalize: bool,
    trust: bool,
    code: str | None = None,
    player: str | None = None,
) -> FrozenAgent:
    """Return the agent that the flags name. `code` replaces the stored spec of a Python agent."""
    from rlwire.experiment.storage.player_results import select_saved_player
    from rlwire.experiment.storage.results import load
    from rlwire.experiment.storage.run_selection import select_run
    from rlwire.experiment.storage.saved_agents import SavedAgent

    results = select_saved_player(load(directory), player)
    selection = select_run(results, parse_index(config), parse_index(run))
    return SavedAgent.from_results(results, selection, code, trust, "--trust").load_agent(normalize)


def parse_index(text: str | None) -> int | str | None:
    """Return `text` as an integer if it is one, since it may also be a label or "best"."""
    return int(text) if text and text.isdecimal() else text
