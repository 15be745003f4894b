"""Extracts action masks from a timestep, and validates them."""

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Ints
from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Timestep
from rlwire.glue.task import MASK_KEY, TERMINATED, Task


def attach_masks(task: Task, lanes: Ints, timestep: Timestep, sender: str) -> Timestep:
    """Return `timestep` with validated masks, taken from its `masks`, observations or info.

    Only a Discrete action space has masks. With any other, `action_mask` is ordinary data.
    `sender` names the source of `timestep` in an error.
    """
    if timestep.masks is None and task.mask_leaf is None:
        for info in timestep.info:
            if MASK_KEY in info:
                break
        else:
            return timestep
    if not isinstance(task.action_space, spaces.Discrete):
        return timestep._replace(masks=None)
    action_count = int(task.action_space.n)
    data = _extract_masks(task, timestep, action_count, sender)
    masks = np.ndarray((len(lanes), action_count), np.uint8, data)
    if bytes(action_count) in data:  # Without such a run of zeros, no mask is empty.
        has_action = masks.any(axis=1)
        if (invalid_lanes := lanes[~has_action & (timestep.step_types < TERMINATED)]).size:
            raise ProtocolError(
                f"{sender} gave an action mask that allows nothing in lane {invalid_lanes[0]}. "
                "Allow at least one action, or end the episode."
            )
        masks[~has_action] = 1  # A learner needs an action to bootstrap from at a time limit.
    return Timestep(*timestep[:4], masks)


def _extract_masks(task: Task, timestep: Timestep, action_count: int, sender: str) -> bytearray:
    """Return a copy of the masks, with one byte for each entry. Bytes are faster to check."""
    raw_masks: object = timestep.masks
    if raw_masks is None and task.mask_leaf is not None:
        raw_masks = timestep.observations[task.mask_leaf].reshape(len(timestep.step_types), -1)
    elif raw_masks is None:
        info_masks = [info.get(MASK_KEY) for info in timestep.info]
        raw_masks = [np.ones(action_count) if mask is None else mask for mask in info_masks]
    try:
        masks = np.asarray(raw_masks)
    except ValueError:  # The lanes' masks differ in length.
        masks = np.empty(0)
    is_valid = (
        masks.shape == (len(timestep.step_types), action_count) and masks.dtype.kind in "biuf"
    )
    if is_valid and masks.itemsize > 1:
        is_allowed = masks != 0
        is_valid = not np.count_nonzero(is_allowed != masks)
        masks = is_allowed
    data = bytearray(masks.tobytes() if is_valid else b"")
    if not is_valid or data.translate(None, b"\0\1"):
        raise ProtocolError(
            f"{sender} gave the action mask {' '.join(str(raw_masks).split()):.80}, but a mask has "
            f"{action_count} entries: 1 for each allowed action, and 0 for the others."
        )
    return data
