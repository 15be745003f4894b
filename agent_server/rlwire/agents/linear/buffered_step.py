"""Runs an agent's bound stages on the arrays of a call to `step`."""

import numpy as np

from rlwire.glue.arrays import Ints, select
from rlwire.glue.interfaces import Decision, Timestep
from rlwire.glue.loop.compiled import CompilableAgent, allocate_timestep
from rlwire.glue.numerics.binding import KernelSequence
from rlwire.glue.task import Task


class BufferedStep:
    """Copies each timestep to the buffers that the stages of `agent` are bound to.

    A copy costs far less than passing the agent's own arrays to a kernel.
    """

    def __init__(self, agent: CompilableAgent, task: Task, has_masks: bool) -> None:
        self._capacity = agent.max_batch_size
        self._buffers = allocate_timestep(task, self._capacity, has_masks)
        self._choices = np.zeros(self._capacity, np.int32)
        self._stages = KernelSequence(agent.bind_step(self._buffers, self._choices))
        self._resize_views(self._capacity)

    def run(self, lanes: Ints, timestep: Timestep) -> Decision:
        """Step `lanes`, and return the index of each one's action."""
        if len(lanes) != self._batch_size:
            if len(lanes) > self._capacity:
                return self._run_in_chunks(lanes, timestep)
            self._resize_views(len(lanes))
        step_types, rewards, observations, _, masks = self._views
        step_types[...] = timestep[0]  # Indexing is faster than attribute access.
        rewards[...] = timestep[1]
        index = 0
        for leaf in timestep[2]:
            observations[index][...] = leaf
            index += 1  # noqa: SIM113  This is faster than `enumerate` for a single leaf.
        if masks is not None and timestep.masks is not None:
            masks[...] = timestep.masks
        if diverged := self._stages.run(lanes):
            return Decision(self._decision.actions, diverged)
        return self._decision  # Creating a `Decision` costs as much as three updates.

    def _run_in_chunks(self, lanes: Ints, timestep: Timestep) -> Decision:
        choices = np.zeros(len(lanes), np.int32)
        diverged: list[int] = []
        for start in range(0, len(lanes), self._capacity):
            chunk = slice(start, start + self._capacity)
            decision = self.run(lanes[chunk], _select_timestep(timestep, chunk))
            choices[chunk] = decision.actions[0]
            diverged += decision.diverged
        return Decision((choices,), diverged)

    def _resize_views(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._views = _select_timestep(self._buffers, slice(batch_size))
        self._decision = Decision((self._choices[:batch_size],))


def _select_timestep(timestep: Timestep, index: slice) -> Timestep:
    step_types, rewards, observations, _, masks = timestep
    selected_masks = None if masks is None else masks[index]
    return Timestep(
        step_types[index], rewards[index], select(observations, index), (), selected_masks
    )
