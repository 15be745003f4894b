"""Parses `--player` and `-P`."""

from collections import defaultdict
from typing import Any

from rlwire.cli.flags import parse_option_flags
from rlwire.glue.errors import OptionError


def parse_player_flags(assignments: list[str] | None) -> dict[str, str]:
    """Return the spec of each player that a value of `--player` names."""
    specs: dict[str, str] = {}
    for assignment in assignments or ():
        player, _, spec = map(str.strip, assignment.partition("="))
        if not (player and spec):
            raise OptionError(f"got --player {assignment!r:.80}, expected --player NAME=SPEC.")
        if player in specs:
            raise OptionError(f"--player names {player} twice. A study can try both agents.")
        specs[player] = spec
    return specs


def parse_player_option_flags(assignments: list[str] | None) -> dict[str, dict[str, Any]]:
    """Return the options of each player that a value of `-P` names."""
    assignments_by_player = defaultdict(list)
    for assignment in assignments or ():
        player, _, option = assignment.strip().partition(".")
        if "=" in player or "=" not in option:
            raise OptionError(f"got -P {assignment!r:.80}, expected -P NAME.KEY=VALUE.")
        assignments_by_player[player].append(option)
    return {player: parse_option_flags(each) for player, each in assignments_by_player.items()}
