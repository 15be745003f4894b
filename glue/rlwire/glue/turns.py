"""The requests and responses of a game, which is an environment with several players."""

import enum
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Batch, Bytes
from rlwire.glue.errors import LimitError, ProtocolError
from rlwire.glue.limits import MAX_PLAYER_NAME_CHARACTERS, MAX_PLAYERS
from rlwire.glue.task import Task

# A name occurs in tables, in directory names and before the period in `-P NAME.KEY=VALUE`.
_PLAYER_NAME = re.compile(rf"\w[\w-]{{0,{MAX_PLAYER_NAME_CHARACTERS - 1}}}")
PLAYER_NAME_RULE = (
    f"1 to {MAX_PLAYER_NAME_CHARACTERS} letters, digits, underscores and inner hyphens"
)

Actions = Mapping[str, Batch]  # A batch of one row for each player that must act.


class GameCommand(enum.IntEnum):
    """What `Environment.step_players` is to do, numbered as in the protocol."""

    RESET = 1
    ACT = 2
    TRUNCATE = 3


class Turn(NamedTuple):
    """The timestep of a player that must act, or that has finished.

    Attributes:
        player: The player's name.
        task: The player's task. It is the same object for as long as its spaces are unchanged.
        step_type: MID if the player must act, and otherwise TERMINATED or TRUNCATED.
        reward: The sum of the player's rewards since its previous turn in this episode.
        observation: A batch of one row.
        info: Gymnasium's `info` for this player.
        mask: An array of shape (1, actions), unless the observation or `info` holds the mask.
    """

    player: str
    task: Task
    step_type: int
    reward: float
    observation: Batch
    info: Mapping[str, Any] = {}
    mask: Bytes | None = None


def create_game_task(players: Mapping[str, Task], sender: str, **fields: Any) -> Task:
    """Return the task of a game. Its own spaces are those that a `Match` presents to the loop.

    Args:
        players: Each player's task. It is empty if the game generates players as it runs.
        sender: Names the game in an error.
        **fields: Further fields of `Task`.
    """
    check_player_count(len(players), sender)
    for name in players:
        check_player_name(name, sender)
    checksum_space = spaces.Box(0, 2**32 - 1, (), np.uint32)
    fields["continuing"] = False  # The players' rewards have no single rate.
    return Task(checksum_space, spaces.Discrete(1), players=dict(players), **fields)


def is_player_name(name: object) -> bool:
    """Return whether `name` is a string that follows `PLAYER_NAME_RULE`."""
    return isinstance(name, str) and _PLAYER_NAME.fullmatch(name) is not None


def check_player_name(name: str, sender: str) -> None:
    """Raise `ProtocolError` unless `name`, from `sender`, is valid."""
    if not is_player_name(name):
        raise ProtocolError(f"{sender} named a player {name!r:.80}, expected {PLAYER_NAME_RULE}.")


def check_player_count(player_count: int, sender: str) -> None:
    """Raise `LimitError` if `sender` has too many players."""
    if player_count > MAX_PLAYERS:
        raise LimitError(
            f"{sender} has {player_count:,} players or more, but the limit is {MAX_PLAYERS:,}."
        )
