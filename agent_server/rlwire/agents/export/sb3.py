"""Exports the deterministic policy of a Stable-Baselines3 model, through PyTorch's exporter."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlwire.agents.export.graph import OPSET_VERSION
from rlwire.agents.export.policy import format_tensor_name
from rlwire.agents.user_code.sb3.values import compute_values
from rlwire.glue.arrays import Array
from rlwire.glue.numerics.normalization import ObservationTransform
from rlwire.glue.task import Task

_EXAMPLE_BATCH_SIZE = 2  # The exporter would treat an axis of length 1 as constant.


def build_sb3_model(model: Any, task: Task, transform: ObservationTransform | None) -> bytes:
    """Return the contents of an ONNX file, with the inputs and outputs of a built-in's.

    Args:
        model: The Stable-Baselines3 model.
        task: The task whose observations the file takes.
        transform: Normalizes those observations, if they are raw.
    """
    module = _PolicyModule(model.policy.cpu(), task, transform).eval()
    leaves = task.observations.leaves
    examples = tuple(
        torch.from_numpy(leaf.values(array))
        for leaf, array in zip(leaves, task.observations.zeros(_EXAMPLE_BATCH_SIZE), strict=True)
    )
    with _configure_export():
        program = torch.onnx.export(
            module,
            (examples,),
            input_names=[format_tensor_name("observation", leaf) for leaf in leaves],
            output_names=["action", "values"],
            opset_version=OPSET_VERSION,
            dynamic_shapes=(tuple({0: "batch"} for _ in leaves),),
            verbose=False,
        )
    model_proto = program.model_proto
    for node in model_proto.graph.node:  # These hold stack traces, with this machine's paths.
        del node.metadata_props[:]
    return bytes(model_proto.SerializeToString())


@contextmanager
def _configure_export() -> Iterator[None]:
    """Skip the distributions' checks, which depend on the data, and hide PyTorch's own notices."""
    distribution = torch.distributions.Distribution
    validates_arguments = distribution._validate_args
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    distribution.set_default_validate_args(False)
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        distribution.set_default_validate_args(validates_arguments)
        logger.setLevel(level)


class _PolicyModule(torch.nn.Module):  # type: ignore[misc]
    """Does in tensors what `policy.predict` and rlwire's adapters do in NumPy."""

    def __init__(self, policy: Any, task: Task, transform: ObservationTransform | None) -> None:
        super().__init__()
        self.policy = policy
        self._leaves = task.observations.leaves
        self._action_space = task.action_space
        self._transform = transform

    def forward(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        space = self.policy.observation_space
        observations: Any
        if self._leaves[0].path:  # The library takes one level of Dict, and no Tuple.
            observations = {
                leaf.path[0]: self._convert_input(tensor, leaf.space, space[leaf.path[0]])
                for leaf, tensor in zip(self._leaves, inputs, strict=True)
            }
        else:
            observations = self._convert_input(inputs[0], self._leaves[0].space, space)
        actions = self.policy._predict(observations, deterministic=True)
        return self._convert_actions(actions), compute_values(self.policy, observations)

    def _convert_input(self, tensor: torch.Tensor, space: Any, model_space: Any) -> torch.Tensor:
        if transform := self._transform:
            tensor = (tensor - _to_tensor(transform.mean)) / _to_tensor(transform.scale)
            tensor = tensor.clamp(_to_tensor(transform.low), _to_tensor(transform.high))
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return tensor.long() - _to_tensor(space.start).long()
        if space.shape != model_space.shape:  # The library puts an image's channels first.
            return tensor.permute(0, 3, 1, 2)
        return tensor

    def _convert_actions(self, actions: torch.Tensor) -> torch.Tensor:
        space: Any = self._action_space
        dtype = _to_tensor(np.zeros(1, space.dtype)).dtype
        actions = actions.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            low, high = _to_tensor(space.low), _to_tensor(space.high)
            if self.policy.squash_output:
                actions = low + 0.5 * (actions + 1.0) * (high - low)
            return actions.to(dtype).clamp(low, high)
        return (actions.long() + _to_tensor(getattr(space, "start", 0)).long()).to(dtype)


def _to_tensor(array: Array | int) -> torch.Tensor:
    return torch.from_numpy(np.array(array))
