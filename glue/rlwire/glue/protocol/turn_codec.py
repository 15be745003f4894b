"""Encodes the requests and the responses of a game's `step_players`."""

from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Discrete

from rlwire.glue.errors import ProtocolError
from rlwire.glue.protocol import codec, plain_data
from rlwire.glue.protocol.array_codec import UINT8, BatchCodec, decode_array
from rlwire.glue.task import MID, Task
from rlwire.glue.turns import Actions, GameCommand, Turn, check_player_count, check_player_name
from rlwire.glue.validation.checks import ValueCheck


class _PlayerCodec:
    """Decodes the observations and the actions of a player whose task is `task`."""

    def __init__(self, player: str, task: Task, sender: str) -> None:
        sender = f"{sender}, for the player {player},"
        self.task = task
        self.observations = BatchCodec(task.observations, "observation", sender)
        self.actions = BatchCodec(task.actions, "action", sender)
        self.check_actions = ValueCheck(task.actions, "action", sender)


class TurnCodec:
    """One end of a game's session. Both ends track the task of each player that has had a turn.

    Args:
        task: The game's task.
        sender: Names the peer in a decoding error.
    """

    def __init__(self, task: Task, sender: str) -> None:
        self._sender = sender
        self._declares_players = bool(task.players)
        self._players = {
            player: _PlayerCodec(player, player_task, sender)
            for player, player_task in (task.players or {}).items()
        }
        self._acting_players: list[str] = []

    @staticmethod
    def encode_request(command: GameCommand, actions: Actions) -> dict[str, Any]:
        """Return the fields of a `StepPlayersRequest`."""
        return {
            "command": int(command),
            "actions": [
                {"player": player, "action": BatchCodec.encode(batch)}
                for player, batch in actions.items()
            ],
        }

    def decode_request(self, request: Any) -> tuple[GameCommand, Actions]:
        """Decode a request, and check that it follows from the last encoded response."""
        if request.command not in list(GameCommand):
            raise ProtocolError(f"{self._sender} sent command {request.command}, expected 1 to 3.")
        command = GameCommand(request.command)
        if command != GameCommand.RESET and not self._acting_players:
            raise ProtocolError(
                f"{self._sender} stepped a game out of order: it has no episode in progress."
            )
        players = [entry.player for entry in request.actions]
        expected_players = self._acting_players if command == GameCommand.ACT else []
        if sorted(players) != sorted(expected_players):
            raise ProtocolError(
                f"{self._sender} sent actions for {players!s:.200}, expected one for each of "
                f"{expected_players!s:.200}."
            )
        actions = {}
        for entry in request.actions:
            player_codec = self._players[entry.player]
            actions[entry.player] = player_codec.actions.decode(entry.action, 1)
            player_codec.check_actions.check_all(actions[entry.player])
        return command, actions

    def encode_turns(self, turns: Sequence[Turn], response: Any) -> None:
        """Add `turns` to the `StepPlayersResponse` `response`."""
        self._acting_players = [turn.player for turn in turns if turn.step_type == MID]
        for turn in turns:
            message = response.turns.add(
                player=turn.player,
                kind=turn.step_type,
                reward=turn.reward,
                observation=BatchCodec.encode(turn.observation),
            )
            if turn.mask is not None:
                message.mask = turn.mask.tobytes()
            if turn.info:
                message.info_data = plain_data.encode_info([turn.info])
            known = self._players.get(turn.player)
            if not (self._declares_players or (known and known.task is turn.task)):
                message.task.CopyFrom(codec.encode_task(turn.task))
                self._players[turn.player] = _PlayerCodec(turn.player, turn.task, self._sender)

    def decode_turns(self, response: Any) -> list[Turn]:
        """Decode a `StepPlayersResponse`, and check the length of each array."""
        return [self._decode_turn(message) for message in response.turns]

    def _decode_turn(self, message: Any) -> Turn:
        sender = self._sender
        player = message.player
        if message.HasField("task") and not self._declares_players:
            check_player_name(player, sender)
            task = codec.decode_player_task(message.task, sender)
            self._players[player] = _PlayerCodec(player, task, sender)
            check_player_count(len(self._players), sender)
        if player not in self._players:
            remedy = "Task.game omits" if self._declares_players else "it has sent no task for"
            raise ProtocolError(f"{sender} gave a turn to {player!r:.80}, which {remedy}.")
        player_codec = self._players[player]
        task = player_codec.task
        observation = player_codec.observations.decode(message.observation, 1)
        info = plain_data.decode_info(data, 1, sender)[0] if (data := message.info_data) else {}
        mask = None
        if data := message.mask:
            action_count = int(space.n) if isinstance(space := task.action_space, Discrete) else 0
            mask = decode_array(data, UINT8, action_count, "mask entries", sender).reshape(1, -1)
        return Turn(player, task, message.kind, message.reward, observation, info, mask)
