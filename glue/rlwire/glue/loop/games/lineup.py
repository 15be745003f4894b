"""Assigns an agent to each player of a game."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import override

from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.interfaces import Agent, AgentFactory, Capability, Description, RunInfo
from rlwire.glue.loop.games.entries import OTHER_PLAYERS, LineupEntry, join_texts, select_options
from rlwire.glue.loop.games.roster import Roster
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Task


class Lineup(AgentFactory):
    """The agents of a game's players, described as one agent. Its sessions are rosters.

    A session's options are those of all the agents, as `join_options` combines them.

    Args:
        factories: The agent of each named player, and that of `OTHER_PLAYERS` if there is one.
    """

    name = "the players' agents"

    def __init__(self, factories: Mapping[str, AgentFactory]) -> None:
        self._factories = factories

    @override
    def describe(self) -> Description:
        descriptions = {key: factory.describe() for key, factory in self._factories.items()}
        capabilities = set()
        if all(Capability.LEARNING in each.capabilities for each in descriptions.values()):
            capabilities.add(Capability.LEARNING)
        if any(Capability.STATE in each.capabilities for each in descriptions.values()):
            capabilities.add(Capability.STATE)
        use_counts = Counter(self._factories.values())
        max_sessions = min(
            descriptions[key].max_sessions // use_counts[factory]
            for key, factory in self._factories.items()
        )
        return Description(
            join_texts({key: each.name for key, each in descriptions.items()}),
            join_texts({key: each.version for key, each in descriptions.items()}),
            capabilities=frozenset(capabilities),
            repeatable=all(each.repeatable for each in descriptions.values()),
            max_lanes=1,
            max_sessions=max(max_sessions, 1),
            instance_id=join_texts({key: each.instance_id for key, each in descriptions.items()}),
            isolated=any(each.isolated for each in descriptions.values()),
        )

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        self._check_players(task)
        if len(seeds) != 1:
            raise OptionError(f"a session of a game holds 1 run, not {len(seeds)}.")
        get_entry = partial(self._get_entry, options)
        return Roster(get_entry, seeds[0], task, runs[0] if runs else RunInfo(0))

    def _get_entry(self, options: OptionTexts, player: str) -> LineupEntry:
        key = player if player in self._factories else OTHER_PLAYERS
        if key not in self._factories:
            raise OptionError(
                f"the player {player} has no agent. Give --player {player}=SPEC, or --agent SPEC "
                "for all the players without one."
            )
        return LineupEntry(self._factories[key], select_options(options, key, self._factories))

    def _check_players(self, task: Task) -> None:
        """Raise `OptionError` unless each agent has a player in `task`."""
        named_players = [key for key in self._factories if key != OTHER_PLAYERS]
        if task.players is None:
            raise OptionError(
                f"--player names {', '.join(named_players):.200}, but this environment has no "
                "players. Use --agent alone."
            )
        for player in named_players if task.players else ():
            if player not in task.players:
                raise OptionError(
                    f"this game has no player {player}. {format_suggestion(player, task.players)}"
                )
        if OTHER_PLAYERS in self._factories and len(named_players) == len(task.players) > 0:
            raise OptionError("every player has an agent of its own, so --agent would not play.")


def select_agent_factory(factory: AgentFactory, task: Task) -> AgentFactory:
    """Return the factory that opens the agent for `task`. In a game, one agent fills every seat."""
    if task.is_game and not isinstance(factory, Lineup):
        return Lineup({OTHER_PLAYERS: factory})
    return factory
