"""The response to `open`, in which a program describes itself."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, override

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from rlwire.glue.errors import LimitError, OptionError, ProtocolError
from rlwire.glue.task import Task
from rlwire.glue.turns import create_game_task
from rlwire.programs.lines.values import (
    check_keys,
    read_object,
    read_space,
    unwrap_singleton,
    wrap_in_list,
)

_Flag = Annotated[bool, BeforeValidator(unwrap_singleton)]
_Number = Annotated[float, BeforeValidator(unwrap_singleton)]
_Names = Annotated[tuple[str, ...], BeforeValidator(wrap_in_list)]
_Space = Annotated[Any, BeforeValidator(lambda value: read_space(value))]
_Options = Annotated[dict[str, Any], BeforeValidator(lambda value: read_object(value, "options"))]
_CommonCapability = Literal["message", "snapshot"]
_PLAYER_KEYS = (
    "observations",
    "actions",
    "min_reward",
    "max_reward",
    "observation_names",
    "action_names",
)


class OpenResponse(BaseModel):
    """The keys that both agents and environments may send."""

    options: _Options = {}
    capabilities: tuple[str, ...] = ()
    repeatable: _Flag = False


class AgentOpenResponse(OpenResponse):
    """An agent's response."""

    capabilities: Annotated[
        tuple[Literal[_CommonCapability, "learning", "state", "values"], ...],
        BeforeValidator(wrap_in_list),
    ] = ()
    wants_info: _Flag = False
    ignores_step_budget: _Flag = False


class BaseEnvironmentResponse(OpenResponse, ABC):
    """The keys that both single-agent environments and games may send."""

    capabilities: Annotated[
        tuple[Literal[_CommonCapability, "reseed", "frame", "reset_options"], ...],
        BeforeValidator(wrap_in_list),
    ] = ()
    discount: _Number = Field(1.0, ge=0, le=1)
    step_limit: Annotated[int, BeforeValidator(unwrap_singleton)] = Field(0, ge=0, lt=2**62)
    stationary: _Flag = False

    @abstractmethod
    def create_task(self) -> Task:
        """Return the task, or raise ValueError with a clause to follow "but"."""


class EnvironmentOpenResponse(BaseEnvironmentResponse):
    """A single-agent environment's response, which defines its task."""

    observations: _Space
    actions: _Space
    min_reward: _Number = -math.inf
    max_reward: _Number = math.inf
    continuing: _Flag = False
    observation_names: _Names = ()
    action_names: _Names = ()

    @override
    def create_task(self) -> Task:
        fields = {key: value for key, value in self if key not in OpenResponse.model_fields}
        task = Task(fields.pop("observations"), fields.pop("actions"), **fields)
        try:
            name_counts = {
                "observation_names": sum(leaf.size for leaf in task.observations.leaves),
                "action_names": getattr(task.actions.space, "n", 0),
            }
        except (LimitError, OptionError) as error:
            raise ValueError(str(error)) from None
        if not self.min_reward <= self.max_reward:
            raise ValueError(
                f'"min_reward" is {self.min_reward:g}, '
                f'and must be at most "max_reward", which is {self.max_reward:g}'
            )
        for key, expected_count in name_counts.items():
            if len(fields[key]) not in (0, expected_count):
                raise ValueError(f'"{key}" needs {expected_count} names, not {len(fields[key])}')
        return task


class GameOpenResponse(BaseEnvironmentResponse):
    """A game's response, which defines the task of each player."""

    players: Annotated[dict[str, Any], BeforeValidator(lambda value: read_object(value, "players"))]

    @override
    def create_task(self) -> Task:
        # Sorted, since a Lua table has no order.
        tasks = {
            player: self.create_player_task(player, definition)
            for player, definition in sorted(self.players.items())
        }
        fields = self.model_dump(include={"discount", "step_limit", "stationary"})
        try:
            return create_game_task(tasks, "it", **fields)
        except (LimitError, ProtocolError) as error:
            raise ValueError(str(error)) from None

    def create_player_task(self, player: str, definition: Any) -> Task:
        """Return the task in `definition`, or raise ValueError with a clause to follow "but"."""
        try:
            if type(definition) is not dict:
                raise ValueError('it must be an object with "observations" and "actions"')
            check_keys(definition, _PLAYER_KEYS)
            fields = {"discount": self.discount, **definition}
            return read_open_response(EnvironmentOpenResponse, fields).create_task()
        except ValueError as error:
            raise ValueError(f'in the task of "{player:.80}", {error}') from None


def read_environment_response(response: dict[str, Any]) -> BaseEnvironmentResponse:
    """Validate an environment's `response`. See `read_open_response`."""
    if response.get("players") is None:
        return read_open_response(EnvironmentOpenResponse, response)
    return read_open_response(GameOpenResponse, response)


def read_open_response[Response: OpenResponse](
    model: type[Response], response: dict[str, Any]
) -> Response:
    """Validate `response` as `model`. A key whose value is null counts as omitted.

    Raises:
        ValueError: With a clause to follow "but".
    """
    check_keys(response, model.model_fields)
    present = {key: value for key, value in response.items() if value is not None}
    try:
        return model.model_validate(present)
    except ValidationError as error:
        first_error = error.errors()[0]
    key = first_error["loc"][0]
    if first_error["type"] == "missing":
        raise ValueError(f'it needs the key "{key}"')
    reason = first_error["msg"].removeprefix("Value error, ")
    raise ValueError(f'in "{key}", {reason[0].lower()}{reason[1:]}')
