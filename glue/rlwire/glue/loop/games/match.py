"""Presents a game to the loop as an environment with one lane, and validates its turns."""

import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np
from gymnasium.spaces import Discrete

from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.errors import ProtocolError, format_suggestion
from rlwire.glue.forwarding import ForwardingEnvironment
from rlwire.glue.interfaces import Environment, SnapshotSupport, Timestep
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED
from rlwire.glue.turns import GameCommand, Turn, check_player_count, check_player_name
from rlwire.glue.validation.checks import ValueCheck
from rlwire.glue.validation.masks import attach_masks

MATCH_KEY = "rlwire.match"  # The entry of `Timestep.info` through which a roster finds the match.
ONLY_LANE = np.zeros(1, np.int32)

_pack_turn_header = struct.Struct("<Bd").pack


class PlayerStep(NamedTuple):
    """A validated turn, with the timestep that holds its observation, its mask and its `info`."""

    turn: Turn
    timestep: Timestep


class _TurnCheck:
    """Validates the turns of one player, for as long as its task is `task`."""

    def __init__(self, turn: Turn, game_name: str) -> None:
        self.task = turn.task
        self._sender = f"{game_name}, for the player {turn.player},"
        self._check_observation = ValueCheck(turn.task.observations, "observation", self._sender)
        space = turn.task.observation_space
        self._choices = range(space.n) if isinstance(space, Discrete) else None
        self._step_types = np.zeros(1, np.uint8)
        self._rewards = np.zeros(1)

    def create_timestep(self, turn: Turn) -> Timestep:
        """Return `turn` as a timestep with a validated mask, but without its type and reward."""
        if not (MID <= turn.step_type <= TRUNCATED and math.isfinite(turn.reward)):
            raise ProtocolError(
                f"{self._sender} gave step kind {turn.step_type} and the reward {turn.reward}, "
                f"expected a kind from {MID} to {TRUNCATED} and a finite number."
            )
        _, task, _, _, observation, info, mask = turn
        step_types = self._step_types
        if not (self._choices and observation[0].item() in self._choices):
            self._check_observation(ONLY_LANE, observation, step_types)
        timestep = Timestep(step_types, self._rewards, observation, (info,) if info else (), mask)
        if mask is None and task.mask_leaf is None and not info:
            return timestep
        step_types[0] = TERMINATED  # An empty mask then allows any action, even if it must act.
        return attach_masks(self.task, ONLY_LANE, timestep, self._sender)


class Match(ForwardingEnvironment):
    """A session of a game. One step is one call to `game.step_players`.

    The loop's observation is a checksum of the turns, by which a restored run is verified. Its
    actions and rewards are placeholders.

    Args:
        game: The game's session.
        name: Names the game in errors.
        is_second_instance: Whether the session is opened beside the training one, for evaluation.

    Attributes:
        steps: The turns of the latest step.
        actions: The actions for the next step, which the roster fills in.
    """

    trusted = True

    def __init__(self, game: Environment, name: str, is_second_instance: bool) -> None:
        self._game = game
        self._name = name
        self._copy_attributes(game)
        self.has_info = True
        self.snapshots = min(game.snapshots, SnapshotSupport.BETWEEN_EPISODES)
        if is_second_instance and not game.task.stationary:
            # A restored instance is verified with the loop's actions, which omit the players'.
            self.snapshots = SnapshotSupport.NONE
        self.steps: list[PlayerStep] = []
        self.actions: dict[str, Batch] = {}
        self._players = game.task.players or {}
        self._checks: dict[str, _TurnCheck] = {}
        self._unfinished_players: set[str] = set()  # Those that have acted in this episode.
        self._finished_players: set[str] = set()
        self._info: dict[str, Any] = {MATCH_KEY: self}  # And each player's final `info`.
        self._timestep = Timestep(
            np.zeros(1, np.uint8), np.zeros(1), (np.zeros(1, np.uint32),), (self._info,)
        )

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        if is_reset := reset.item():
            self._start_episode()
            turns = self._game.step_players(GameCommand.RESET, {})
        else:
            turns = self._game.step_players(GameCommand.ACT, self.actions)
        acted_players = self.actions
        self.steps = self._validate_turns(turns)
        self.actions = {}
        step_types = [turn.step_type for turn in turns]
        if MID in step_types:
            step_type = FIRST if is_reset else MID
        elif is_reset:
            raise ProtocolError(f"{self._name} started an episode in which no player must act.")
        else:
            self._require_all_finished()
            step_type = TRUNCATED if TRUNCATED in step_types else TERMINATED
        timestep = self._timestep
        timestep[0][0] = step_type
        timestep[2][0][0] = _compute_checksum(turns, [*acted_players.values()])
        return timestep

    def truncate_episode(self) -> None:
        """End the episode at the latest step, with a final turn in `steps` for every player."""
        for index, (turn, timestep) in enumerate(self.steps):
            if turn.step_type == MID:
                self.steps[index] = PlayerStep(turn._replace(step_type=TRUNCATED), timestep)
                self._unfinished_players.remove(turn.player)
                self._finished_players.add(turn.player)
        if self._unfinished_players or self._players.keys() - self._finished_players:
            turns = self._game.step_players(GameCommand.TRUNCATE, {})
            self.steps += self._validate_turns(turns)
            self._require_all_finished()

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        return getattr(self._game, method_name)(*arguments.values())

    def _start_episode(self) -> None:
        self.actions = {}
        self._unfinished_players.clear()
        self._finished_players.clear()
        self._info.clear()
        self._info[MATCH_KEY] = self

    def _validate_turns(self, turns: Sequence[Turn]) -> list[PlayerStep]:
        steps = []
        acting_players = set()
        for turn in turns:
            player = turn.player
            check = self._checks.get(player)
            if check is None or check.task is not turn.task:
                check = self._create_check(turn)
            if player in acting_players:
                raise ProtocolError(f"{self._name} listed the player {player} twice in one step.")
            steps.append(PlayerStep(turn, check.create_timestep(turn)))
            if turn.step_type == MID:
                acting_players.add(player)
                self._unfinished_players.add(player)
            else:
                self._unfinished_players.discard(player)
                self._finished_players.add(player)
                if turn.info:
                    self._info[player] = turn.info
        return steps

    def _create_check(self, turn: Turn) -> _TurnCheck:
        player = turn.player
        check_player_name(player, self._name)
        if self._players and player not in self._players:
            raise ProtocolError(
                f"{self._name} gave a turn to {player}, which is not among the players that it "
                f"declared. {format_suggestion(player, self._players)}"
            )
        if player in self._unfinished_players:
            raise ProtocolError(f"{self._name} changed the spaces of {player} in mid-episode.")
        check = self._checks[player] = _TurnCheck(turn, self._name)
        check_player_count(len(self._checks), self._name)
        return check

    def _require_all_finished(self) -> None:
        if self._unfinished_players:
            raise ProtocolError(
                f"{self._name} ended an episode without a final turn for "
                f"{', '.join(sorted(self._unfinished_players)):.200}. Each player that has acted "
                "must be terminated or truncated, with its last observation and reward."
            )


def wrap_if_game(
    environment: Environment, name: str, is_second_instance: bool = False
) -> Environment:
    """Return a `Match` for a game, and any other `environment` as it is."""
    return Match(environment, name, is_second_instance) if environment.task.is_game else environment


def _compute_checksum(turns: Sequence[Turn], batches: list[Batch]) -> int:
    """Return the CRC-32 of `turns`, and of the `batches` of actions that led to them."""
    parts: list[bytes] = []
    for player, _, step_type, reward, observation, _, _ in turns:
        parts += player.encode(), _pack_turn_header(step_type, reward)
        batches.append(observation)
    parts += [
        array[0].encode(errors="replace") if array.dtype.hasobject else array.tobytes()
        for batch in batches
        for array in batch
    ]
    return zlib.crc32(b"".join(parts))
