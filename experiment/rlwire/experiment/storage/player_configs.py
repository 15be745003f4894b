"""Describes a game's configuration as one player saw it: one agent, on a task of its own."""

from typing import NamedTuple

from rlwire.experiment.config.records import ComponentRecord, Config, TaskRecord
from rlwire.glue.loop.games.entries import OTHER_PLAYERS, select_options, select_text
from rlwire.glue.options import format_option

_AGENT_PREFIX = "agent."  # Of the keys in `Config.swept`.


class Seating(NamedTuple):
    """Where an agent played.

    Attributes:
        game: The name of the environment.
        player: The agent's player.
        opponents: The labels of the other agents, or "" if it played every player.
    """

    game: str
    player: str
    opponents: str


def list_players(config: Config) -> list[str]:
    """Return the players that the configuration's game declares. Other tasks have none."""
    return list(config.task.players or ()) if config.task else []


def select_player_config(config: Config, player: str) -> tuple[Config, Seating]:
    """Return `config` with only the agent of `player`. The others become part of its environment.

    Configurations thus have the same environment only if the player met the same opponents.
    """
    key = _get_agent_key(config, player)
    opponent_keys = [other for other in config.agent.players if other != key]
    opponent_labels = {other: _format_agent_label(config, other) for other in opponent_keys}
    opponents = ", ".join(
        label if len(opponent_labels) == 1 or other == OTHER_PLAYERS else f"{other}={label}"
        for other, label in opponent_labels.items()
    )
    environment = config.environment
    game = environment.label
    if environment.name and environment.label == environment.spec:
        game = environment.name
    seating = Seating(game, player, opponents)
    opponent_records = [
        _select_agent_record(config, other)
        for other in list_players(config)
        if _get_agent_key(config, other) != key
    ]
    seat_options = {
        "player": player,
        "opponents": [[each.label, each.version, each.options] for each in opponent_records],
    }
    label = f"{game} as {player}" + (f" against {opponents}" if opponents else "")
    swept = {name: value for name, value in config.swept.items() if name.startswith("environment.")}
    swept |= {_AGENT_PREFIX + name: value for name, value in _select_swept(config, key).items()}
    updates = {
        "label": f"{_format_agent_label(config, key)} on {label}",
        "agent": _select_agent_record(config, player),
        "environment": environment.model_copy(
            update={"label": label, "options": (environment.options or {}) | seat_options}
        ),
        "swept": swept,
        "task": _select_task_record(config, player),
    }
    return config.model_copy(update=updates), seating


def _get_agent_key(config: Config, player: str) -> str:
    return player if player in config.agent.players else OTHER_PLAYERS


def _select_agent_record(config: Config, player: str) -> ComponentRecord:
    record = config.agent
    options = select_options(record.options or {}, player, ())
    if not record.players:
        return record.model_copy(update={"options": options})
    key = _get_agent_key(config, player)
    (member,) = [each for each in record.to_component("agent").members if each.player == key]
    metadata = record.to_metadata().model_copy(
        update={
            "name": select_text(record.name, key),
            "version": select_text(record.version, key),
            "options": options,
        }
    )
    return ComponentRecord.from_component(member, metadata)


def _select_swept(config: Config, key: str) -> dict[str, object]:
    options = {
        name.removeprefix(_AGENT_PREFIX): value
        for name, value in config.swept.items()
        if name.startswith(_AGENT_PREFIX)
    }
    return select_options(options, key, config.agent.players)


def _format_agent_label(config: Config, key: str) -> str:
    swept = (f"{name}={format_option(value)}" for name, value in _select_swept(config, key).items())
    return " ".join([config.agent.players.get(key, config.agent.label), *swept])


def _select_task_record(config: Config, player: str) -> TaskRecord:
    assert config.task
    assert config.task.players
    messages = (config.task.message or {}).get("game", {}).get("players", ())
    message = next((each.get("task") for each in messages if each.get("name") == player), None)
    return config.task.players[player].model_copy(update={"message": message})
