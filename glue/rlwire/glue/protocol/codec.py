"""Encodes tasks, models, transitions and descriptions as messages.

Each decoder raises ProtocolError for an invalid message, and names the peer as `sender`.
"""

import math

from rlwire.glue import limits
from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Capability, Description
from rlwire.glue.options import OptionInfo
from rlwire.glue.protocol.array_codec import (
    FLOAT64,
    INT32,
    UINT8,
    BatchCodec,
    decode_array,
    decode_unsized_array,
)
from rlwire.glue.protocol.space_codec import decode_space, encode_space
from rlwire.glue.task import Model, Task, Transitions
from rlwire.glue.turns import check_player_count, create_game_task
from rlwire.v1 import server_pb2, task_pb2

REVISION = 3  # `Description.revision`. rlwire 0.1.0 and third-party servers report 0.
# The fields of `Task` that need no conversion.
_TASK_FIELDS = (
    "step_limit",
    "own_step_limit",
    "continuing",
    "own_dynamics",
    "exploring_starts",
    "has_model",
    "stationary",
    "dataset_timesteps",
    "normalizes_observations",
)


def encode_task(task: Task) -> task_pb2.Task:
    """Encode `task`."""
    players = [
        task_pb2.Player(name=name, task=encode_task(player_task))
        for name, player_task in (task.players or {}).items()
    ]
    return task_pb2.Task(
        game=task_pb2.Game(players=players) if task.is_game else None,
        observations=encode_space(task.observations.space),
        actions=encode_space(task.actions.space),
        discount=task.discount,
        min_reward=task.min_reward,
        max_reward=task.max_reward,
        notes=task.notes,
        observation_names=task.observation_names,
        action_names=task.action_names,
        **{name: getattr(task, name) for name in _TASK_FIELDS},
    )


def decode_task(message: task_pb2.Task, sender: str) -> Task:
    """Decode a task, and validate its spaces, discount, reward range and names."""
    discount = message.discount if message.HasField("discount") else 1.0
    min_reward = message.min_reward if message.HasField("min_reward") else -math.inf
    max_reward = message.max_reward if message.HasField("max_reward") else math.inf
    if not 0 <= discount <= 1:
        raise ProtocolError(f"{sender} sent the discount {discount}, expected 0 to 1.")
    if not min_reward <= max_reward:
        raise ProtocolError(
            f"{sender} sent min_reward={min_reward} and max_reward={max_reward}, "
            "expected min_reward <= max_reward."
        )
    fields = {name: getattr(message, name) for name in _TASK_FIELDS}
    if message.HasField("game"):
        players = _decode_players(message.game, sender)
        return create_game_task(
            players, sender, discount=discount, notes=dict(message.notes), **fields
        )
    task = Task(
        decode_space(message.observations, "observation", sender),
        decode_space(message.actions, "action", sender),
        discount,
        min_reward,
        max_reward,
        notes=dict(message.notes),
        observation_names=tuple(message.observation_names),
        action_names=tuple(message.action_names),
        **fields,
    )
    _ = task.actions  # Building a layout checks further limits.
    observation_size = sum(leaf.size for leaf in task.observations.leaves)
    for label, names, expected_count in (
        ("observation", task.observation_names, observation_size),
        ("action", task.action_names, message.actions.discrete.count),
    ):
        if len(names) not in (0, expected_count):
            raise ProtocolError(
                f"{sender} sent {len(names)} {label} names, expected {expected_count} or none."
            )
    return task


def decode_player_task(message: task_pb2.Task, sender: str) -> Task:
    """Decode the task of one player, which must not be a game itself."""
    if message.HasField("game"):
        raise ProtocolError(f"{sender} sent a player whose task has players of its own.")
    return decode_task(message, sender)


def _decode_players(game: task_pb2.Game, sender: str) -> dict[str, Task]:
    check_player_count(len(game.players), sender)
    players = {player.name: decode_player_task(player.task, sender) for player in game.players}
    if len(players) < len(game.players):
        raise ProtocolError(f"{sender} sent two players with the same name.")
    return players


def encode_model(model: Model) -> task_pb2.Model:
    """Encode `model`."""
    return task_pb2.Model(
        states=model.states,
        actions=model.actions,
        observations=BatchCodec.encode(model.observations),
        offsets=model.offsets.astype(INT32).tobytes(),
        successors=model.successors.astype(INT32).tobytes(),
        probabilities=model.probabilities.astype(FLOAT64).tobytes(),
        rewards=model.rewards.astype(FLOAT64).tobytes(),
        terminal=model.terminal.astype(UINT8).tobytes(),
        start=model.start.astype(FLOAT64).tobytes(),
    )


def decode_model(message: task_pb2.Model, task: Task, sender: str) -> Model:
    """Decode a model of `task`, and check the length of each array."""
    state_count = message.states
    row_count = state_count * message.actions
    if not row_count:
        raise ProtocolError(
            f"{sender} sent a model with {state_count} states and {message.actions} actions, "
            "expected at least 1 of each."
        )
    observation_codec = BatchCodec(task.observations, "observation", sender)
    successors = decode_unsized_array(message.successors, INT32, "successors", sender)
    return Model(
        state_count,
        message.actions,
        observation_codec.decode(message.observations, state_count),
        decode_array(message.offsets, INT32, row_count + 1, "offsets", sender),
        successors,
        decode_array(message.probabilities, FLOAT64, len(successors), "probabilities", sender),
        decode_array(message.rewards, FLOAT64, row_count, "rewards", sender),
        decode_array(message.terminal, UINT8, state_count, "terminal flags", sender),
        decode_array(message.start, FLOAT64, state_count, "start probabilities", sender),
    )


def encode_transitions(transitions: Transitions) -> task_pb2.Transitions:
    """Encode `transitions`."""
    return task_pb2.Transitions(
        lanes=transitions.lanes.tobytes(),
        observations=BatchCodec.encode(transitions.observations),
        actions=BatchCodec.encode(transitions.actions),
        rewards=transitions.rewards.tobytes(),
        next_observations=BatchCodec.encode(transitions.next_observations),
        kinds=transitions.step_types.tobytes(),
    )


def decode_transitions(message: task_pb2.Transitions, task: Task, sender: str) -> Transitions:
    """Decode transitions of `task`, and check the length of each array."""
    lanes = decode_unsized_array(message.lanes, INT32, "lanes", sender)
    observation_codec = BatchCodec(task.observations, "observation", sender)
    return Transitions(
        lanes,
        observation_codec.decode(message.observations, len(lanes)),
        BatchCodec(task.actions, "action", sender).decode(message.actions, len(lanes)),
        decode_array(message.rewards, FLOAT64, len(lanes), "rewards", sender),
        observation_codec.decode(message.next_observations, len(lanes)),
        decode_array(message.kinds, UINT8, len(lanes), "kinds", sender),
    )


def encode_description(description: Description) -> server_pb2.Description:
    """Encode `description`, with the revision of this server."""
    return server_pb2.Description(
        name=description.name,
        version=description.version,
        summary=description.summary,
        options=[
            server_pb2.Option(name=name, type=type_name, default_value=default, meaning=meaning)
            for name, type_name, default, meaning in description.options
        ],
        features=[f"FEATURE_{capability.name}" for capability in sorted(description.capabilities)],
        repeatable=description.repeatable,
        max_lanes=description.max_lanes,
        max_sessions=description.max_sessions,
        instance_id=description.instance_id,
        isolated=description.isolated,
        revision=REVISION,
    )


def decode_description(message: server_pb2.Description) -> Description:
    """Decode a description, and ignore any feature that this version does not define."""
    features = set(map(int, message.features))
    return Description(
        message.name,
        message.version,
        message.summary,
        tuple(
            OptionInfo(option.name, option.type, option.default_value, option.meaning)
            for option in message.options
        ),
        frozenset(capability for capability in Capability if capability in features),
        message.repeatable,
        min(message.max_lanes or 1, limits.MAX_LANES),
        message.max_sessions or 1,
        message.instance_id,
        message.isolated,
    )
