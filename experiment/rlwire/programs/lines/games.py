"""A program's run as a game, whose responses have a turn for each player."""

from collections.abc import Sequence
from typing import Any, override

from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.errors import LimitError, OptionError, ProtocolError, format_suggestion
from rlwire.glue.interfaces import Timestep
from rlwire.glue.task import MID, TERMINATED, TRUNCATED, Task
from rlwire.glue.turns import Actions, GameCommand, Turn, check_player_count
from rlwire.programs.lines.client import LineClient
from rlwire.programs.lines.responses import GameOpenResponse
from rlwire.programs.lines.sessions import TIMESTEP_KEYS, LineEnvironment
from rlwire.programs.lines.values import (
    check_keys,
    read_flag,
    read_number,
    read_object,
    read_value,
    write_value,
)


class LineGame(LineEnvironment):
    """A game program's run."""

    def __init__(self, client: LineClient, response: GameOpenResponse) -> None:
        super().__init__(client, response)
        self._response = response
        self._tasks: dict[str, Task] = dict(self.task.players or {})
        self._turn_keys = TIMESTEP_KEYS if self._tasks else TIMESTEP_KEYS | {"task"}

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        raise OptionError(f"{self._client.name} is a game, which needs an agent for each player.")

    @override
    def step_players(self, command: GameCommand, actions: Actions) -> Sequence[Turn]:
        request: dict[str, Any] = {"truncate": True}
        if command == GameCommand.RESET:
            request = self._next_reset_request
            self._next_reset_request = {"reset": True}
        elif command == GameCommand.ACT:
            values = {
                player: write_value(self._tasks[player].actions, batch)
                for player, batch in actions.items()
            }
            request = {"actions": values}
        response = self._client.send_request(request)
        try:
            check_keys(response, ["players"], "players")
            # Sorted, since a Lua table has no order.
            turns = sorted(read_object(response["players"], "players").items())
            return [self._read_turn(player, turn) for player, turn in turns]
        except (ValueError, OverflowError, ProtocolError, LimitError) as error:
            raise self._client.create_error(error) from None

    def _read_turn(self, player: str, turn: Any) -> Turn:
        if type(turn) is not dict:
            raise ValueError(f'the turn of "{player:.80}" must be an object')
        check_keys(turn, self._turn_keys, "observation")
        if "task" in turn:
            self._tasks[player] = self._response.create_player_task(player, turn["task"])
            check_player_count(len(self._tasks), "it")
        if not (task := self._tasks.get(player)):
            if not self.task.players:
                raise ValueError(f'the first turn of "{player:.80}" needs the key "task"')
            suggestion = format_suggestion(player, self._tasks)
            raise ValueError(f'"{player:.80}" is not one of its players. {suggestion}')
        terminated = read_flag(turn.get("terminated", False), "terminated")
        truncated = read_flag(turn.get("truncated", False), "truncated")
        return Turn(
            player,
            task,
            TERMINATED if terminated else TRUNCATED if truncated else MID,
            read_number(turn.get("reward", 0), "reward"),
            read_value(task.observations, turn["observation"], f"the observation of {player}"),
            read_object(turn.get("info"), "info"),
        )
