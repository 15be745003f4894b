"""Base classes for a session that delegates to another: a wrapper, a router or a proxy.

Every method but `step` calls `_forward`, so a subclass handles all of them in one method, and
overrides only those that need more. `step` is on the hot path, so each subclass implements it.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast, override

from rlwire.glue.arrays import Batch, Bytes, Floats, Ints
from rlwire.glue.interfaces import Agent, Environment, Session
from rlwire.glue.task import Model, Transitions
from rlwire.glue.turns import Actions, GameCommand, Turn


def _list_attribute_names(interface: type) -> tuple[str, ...]:
    """Return the attributes that `interface` declares. A wrapper does not inherit `trusted`."""
    names = *inspect.get_annotations(Session), *inspect.get_annotations(interface)
    return tuple(name for name in names if name != "trusted")


class ForwardingSession(Session, ABC):
    """Forwards the methods of `Session`."""

    _attribute_names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        """Call a method of the target session, and return its result.

        Args:
            method_name: The method's name in the interface, and its field name in the protocol.
            **arguments: Its arguments, with the names and in the order of the interface.
        """

    def _copy_attributes(self, target: Session) -> None:
        """Copy the interface's attributes from `target`. A missing one becomes None."""
        for name in self._attribute_names:
            setattr(self, name, getattr(target, name, None))

    @override
    def snapshot(self, lane: int) -> bytes:
        return cast(bytes, self._forward("snapshot", lane=lane))

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        self._forward("restore", lane=lane, snapshot=snapshot)

    @override
    def message(self, lane: int, text: str) -> str:
        return cast(str, self._forward("message", lane=lane, text=text))

    @override
    def close(self) -> None:
        self._forward("close")


class ForwardingEnvironment(ForwardingSession, Environment):
    """Forwards the methods of `Environment`, except `step`."""

    _attribute_names = _list_attribute_names(Environment)

    @override
    def step_players(self, command: GameCommand, actions: Actions) -> Sequence[Turn]:
        turns = self._forward("step_players", command=command, actions=actions)
        return cast("Sequence[Turn]", turns)

    @override
    def set_reset_options(self, lane: int, options: Mapping[str, Any]) -> None:
        self._forward("set_reset_options", lane=lane, options=options)

    @override
    def reseed(self, lane: int, seed: int) -> None:
        self._forward("reseed", lane=lane, seed=seed)

    @override
    def get_normalization(self, lane: int) -> bytes:
        return cast(bytes, self._forward("get_normalization", lane=lane))

    @override
    def set_normalization(self, lane: int, statistics: bytes, frozen: bool) -> None:
        self._forward("set_normalization", lane=lane, statistics=statistics, frozen=frozen)

    @override
    def frame(self, lane: int) -> Bytes:
        return cast(Bytes, self._forward("frame", lane=lane))

    @override
    def model(self, lane: int) -> Model:
        return cast(Model, self._forward("model", lane=lane))


class ForwardingAgent(ForwardingSession, Agent):
    """Forwards the methods of `Agent`, except `step`."""

    _attribute_names = _list_attribute_names(Agent)

    @override
    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        self._forward("prepare", lanes=lanes, model=model, walks=walks)

    @override
    def learn_offline(self, lane: int, dataset: Transitions) -> bool:
        return bool(self._forward("learn_offline", lane=lane, dataset=dataset))

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return cast("Mapping[str, Floats]", self._forward("take_metrics", lanes=lanes))

    @override
    def finish_runs(self, lanes: Ints) -> Mapping[str, Floats]:
        return cast("Mapping[str, Floats]", self._forward("finish_runs", lanes=lanes))

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        return cast(Floats, self._forward("values", lane=lane, observations=observations))

    @override
    def set_learning(self, learning: bool) -> None:
        self._forward("set_learning", learning=learning)

    @override
    def get_state(self, lane: int) -> bytes:
        return cast(bytes, self._forward("get_state", lane=lane))

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        self._forward("set_state", lane=lane, state=state)
