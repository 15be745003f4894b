"""The ONNX graph from observations, through a basis and its weights, to the greedy action."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.agents.bases.inputs import get_leaf_order
from rlwire.agents.export.features import add_feature_nodes
from rlwire.agents.export.graph import Graph, Tensor
from rlwire.agents.linear import LinearAgent
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent
from rlwire.glue.numerics.normalization import ObservationTransform
from rlwire.glue.spaces import Leaf
from rlwire.glue.task import MASK_KEY


def build_policy_model(
    agent: Agent, lane: int = 0, masked: bool = False, transform: ObservationTransform | None = None
) -> bytes:
    """Return the contents of an ONNX file with a greedy policy.

    The input is `observation`, and the outputs are `action` and `values`. Each is a batch of
    Gymnasium's own values, and each leaf of a Dict or a Tuple has a name such as `observation.arm`.

    Args:
        agent: A built-in control learner with a built-in basis.
        lane: The lane whose policy is exported.
        masked: Whether to add the input `action_mask`.
        transform: Normalizes the observations, which are then raw.
    """
    if not isinstance(agent, LinearAgent) or agent.weights(lane).shape[1] != agent.actions.count:
        raise OptionError("this agent has no action values, so it has no policy to export.")
    if agent.basis.version:  # Even a subclass of a built-in basis may compute other features.
        raise OptionError(
            f"cannot export basis={agent.options['basis']}: only a policy over a built-in basis "
            "can be exported."
        )
    task = agent.task
    action_count = agent.actions.count
    is_discrete = isinstance(task.action_space, spaces.Discrete)
    if masked and not is_discrete:
        raise OptionError(
            f"cannot add a mask for {task.action_space!s:.200}: only a Discrete action space has "
            "masks."
        )

    graph = Graph()
    inputs = [_add_observation_input(graph, leaf, transform) for leaf in task.observations.leaves]
    rows = graph("Concat", *[inputs[index] for index in get_leaf_order(task.observations)], axis=1)
    features = add_feature_nodes(agent.basis, graph, rows, lane)
    weights = agent.weights(lane).astype(float)
    if agent.basis.is_sparse:
        values = graph.sum(graph("Gather", weights[:, :, 0], features), 1)
    else:
        values = graph("MatMul", features, weights[0].T)
    values = graph("Add", values, agent.get_value_offset(lane))

    mask = None
    if is_discrete and task.mask_leaf is not None:
        mask = inputs[task.mask_leaf]
    elif masked:
        mask = graph.cast(graph.add_input(MASK_KEY, np.int8, [action_count]), float)
    masked_values = graph("Where", graph("Greater", mask, 0.0), values, -np.inf) if mask else values
    greedy_index = graph("ArgMax", masked_values, axis=1, keepdims=0)
    all_actions = agent.actions.to_batch(np.arange(action_count, dtype=np.int32))
    for leaf, table in zip(task.actions.leaves, all_actions, strict=True):
        action = graph("Gather", leaf.values(table), greedy_index)
        name = format_tensor_name("action", leaf)
        graph.add_output(name, action, np.dtype(leaf.space.dtype), leaf.shape)
    graph.add_output("values", values, float, [action_count])
    return graph.to_bytes(agent.name)


def _add_observation_input(
    graph: Graph, leaf: Leaf, transform: ObservationTransform | None
) -> Tensor:
    """Declare an input for `leaf`. Return it flattened, with discrete values numbered from zero."""
    name = format_tensor_name("observation", leaf)
    if leaf.dtype.hasobject:
        raise OptionError(f"cannot export a policy that reads {name}, which is Text.")
    dtype = transform.input_dtype if transform else np.dtype(leaf.space.dtype)
    tensor = graph.add_input(name, dtype, leaf.shape)
    if transform:
        centered = graph("Sub", graph.cast(tensor, transform.mean.dtype), transform.mean)
        scaled = graph("Div", centered, transform.scale)
        clipped = graph("Min", graph("Max", scaled, transform.low), transform.high)
        tensor = graph.cast(clipped, leaf.dtype)
    start: Any = getattr(leaf.space, "start", 0)
    return graph("Sub", graph("Flatten", graph.cast(tensor, float)), np.ravel(start).astype(float))


def format_tensor_name(prefix: str, leaf: Leaf) -> str:
    """Return the name of the input or output for `leaf`, such as `observation.arm`."""
    return ".".join([prefix, *map(str, leaf.path)])
