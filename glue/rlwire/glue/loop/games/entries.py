"""The agent that a lineup assigns to a player."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, override

from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent, AgentFactory, Capability, Description, RunInfo
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Task

SELF_PLAY = "self"
OTHER_PLAYERS = "*"  # The key of the agent that fills every player without an agent of its own.
_TEXT_SEPARATOR = "; "


class LineupEntry(NamedTuple):
    """An agent, with its options."""

    factory: AgentFactory
    options: OptionTexts

    @property
    def is_self_play(self) -> bool:
        """Whether it stands for a frozen copy of another player's agent."""
        return isinstance(self.factory, SelfPlayFactory)


class SelfPlayFactory(AgentFactory):
    """Stands for `self` in a lineup. The roster opens a copy of another player's agent instead."""

    name = SELF_PLAY

    @override
    def describe(self) -> Description:
        return Description(SELF_PLAY, capabilities=frozenset({Capability.LEARNING}))

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        raise OptionError(f"{SELF_PLAY} copies another player. Give it as --player NAME=self.")


def join_options[Value](options_by_key: Mapping[str, Mapping[str, Value]]) -> dict[str, Value]:
    """Return the options of a lineup, in which a named player's have the prefix "NAME."."""
    return {
        name if key == OTHER_PLAYERS else f"{key}.{name}": value
        for key, options in options_by_key.items()
        for name, value in options.items()
    }


def select_options[Value](
    options: Mapping[str, Value], key: str, keys: Collection[str]
) -> dict[str, Value]:
    """Return the options of the agent `key`, from those of a lineup whose agents are `keys`."""
    if key == OTHER_PLAYERS:
        prefixes = tuple(f"{player}." for player in keys)
        return {name: value for name, value in options.items() if not name.startswith(prefixes)}
    return {
        name.removeprefix(f"{key}."): value
        for name, value in options.items()
        if name.startswith(f"{key}.")
    }


def join_texts(texts: Mapping[str, str]) -> str:
    """Return the name or the version of a lineup, such as "*=sarsa; player_2=random"."""
    return _TEXT_SEPARATOR.join(f"{key}={text}" for key, text in sorted(texts.items()))


def select_text(joined_texts: str | None, key: str) -> str | None:
    """Return the text of the agent `key` in a result of `join_texts`, or None if it has none."""
    parts = (part.partition("=") for part in (joined_texts or "").split(_TEXT_SEPARATOR))
    return next((text for part_key, _, text in parts if part_key == key), None)
