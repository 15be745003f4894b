"""Combines the agents of a game's players into one component."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlwire.experiment.config.components import Component, make_component
from rlwire.experiment.config.specs import LineupSpec, SelfPlaySpec
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.games.entries import OTHER_PLAYERS, join_options
from rlwire.glue.turns import PLAYER_NAME_RULE, is_player_name

type Options = Mapping[str, Any]


def make_agent(
    agent: object,
    agent_options: Options | None,
    players: Mapping[str, object] | None,
    player_options: Mapping[str, Options] | None,
) -> Component:
    """Validate the arguments of `run` that have these names, and return their one component."""
    players = players or {}
    player_options = player_options or {}
    for name, value in (("players", players), ("player_options", player_options)):
        if not isinstance(value, Mapping):
            raise OptionError(
                f"{name} is {value!r:.80}, expected a dict with a key for each player."
            )
    for player in player_options.keys() - players.keys():
        raise OptionError(
            f"the player {player} has options, but no agent of its own. Add --player {player}=SPEC."
        )
    if agent is None and (agent_options or not players):
        raise OptionError("agent is None, expected an agent, or else players and no agent_options.")
    members = {}
    if agent is not None:
        members[OTHER_PLAYERS] = make_component("agent", agent, agent_options, Path.cwd())
    for player, source in players.items():
        check_player_key(player)
        options = player_options.get(player)
        members[player] = make_component("agent", source, options, Path.cwd(), player=player)
    return combine_members(members)


def check_player_key(player: object) -> None:
    """Raise `OptionError` unless a game could have a player of that name."""
    if not is_player_name(player):
        raise OptionError(f"a player is named {player!r:.80}, expected {PLAYER_NAME_RULE}.")


def combine_members(members: Mapping[str, Component]) -> Component:
    """Return the lineup of `members`, by player, or the one agent if it fills every player."""
    if default := members.get(OTHER_PLAYERS):
        if isinstance(default.spec, SelfPlaySpec):
            raise OptionError("self copies another player. Give it as --player NAME=self.")
        if len(members) == 1:
            return default
        for name in default.user_options:
            if "." in name and (player := name.partition(".")[0]) in members:
                raise OptionError(f"the agent's option {name} is ambiguous: {player} is a player.")
    for member in members.values():
        if member.replicas:
            raise OptionError(
                f"{member.label} has replicas, which cannot be combined with --player."
            )
    labels = {key: member.label for key, member in members.items()}
    return Component(
        "agent",
        LineupSpec.from_specs({key: member.spec for key, member in members.items()}),
        format_lineup_label(labels),
        join_options({key: member.user_options for key, member in members.items()}),
        member_labels=labels,
    )


def move_members(component: Component, sources: Mapping[str, object]) -> Component:
    """Return `component` with the new address, path or class of each agent in `sources`."""
    specs = {}
    for key, source in sources.items():
        if key not in component.member_labels:
            flag = "--agent" if key == OTHER_PLAYERS else f"--player {key}"
            raise OptionError(f"{flag} was not part of this experiment, so it cannot be moved.")
        specs[key] = make_component("agent", source, {}, Path.cwd(), player=key).spec
    return component.replace_specs(lambda member: specs.get(member.player, member.spec))


def format_lineup_label(labels: Mapping[str, str]) -> str:
    """Return a label such as "sarsa, player_2=random"."""
    return ", ".join(
        label if key == OTHER_PLAYERS else f"{key}={label}" for key, label in labels.items()
    )
