"""Compares two spaces, to decide whether data from one has the same meaning in the other."""

import numpy as np
from gymnasium import spaces

from rlwire.glue.spaces import Layout, Leaf
from rlwire.glue.task import Task

_BOUND_TOLERANCE = 1e-6  # Relative. It allows for rounding to float32.
_MAX_FINITE_BOUND = 1e30  # Many environments write an infinite bound as the largest float32.


def describe_task_difference(actual: Task, expected: Task) -> str:
    """Apply `describe_space_difference` to the observations, and then to the actions."""
    difference = describe_space_difference(
        actual.observations, expected.observations, "observation"
    )
    return difference or describe_space_difference(actual.actions, expected.actions, "action")


def describe_space_difference(actual: Layout, expected: Layout, label: str) -> str:
    """Return a clause that names the first difference, or "" if there is none.

    The precision of floating-point numbers and the order of a Dict's keys are ignored.

    Args:
        actual: The space of the data.
        expected: The space in which it is to be used.
        label: The name of a value, such as "observation".
    """
    actual_leaves = {leaf.path: leaf for leaf in actual.leaves}
    if actual_leaves.keys() != {leaf.path for leaf in expected.leaves}:
        actual_names, expected_names = (
            ", ".join(leaf.label(label) for leaf in layout.leaves) for layout in (actual, expected)
        )
        return f"it has {actual_names:.200}, expected {expected_names:.200}"
    for leaf in expected.leaves:
        if difference := _describe_leaf_difference(actual_leaves[leaf.path], leaf, label):
            return difference
    return ""


def _describe_leaf_difference(actual: Leaf, expected: Leaf, label: str) -> str:
    name = expected.label(label)
    is_box = isinstance(actual.space, spaces.Box) and isinstance(expected.space, spaces.Box)
    if not is_box:
        if actual.space == expected.space:
            return ""
        return f"{name} is in {actual.space!s:.120}, expected {expected.space!s:.120}"
    if actual.shape != expected.shape:
        return f"{name} has shape {actual.shape}, expected {expected.shape}"
    if actual.dtype != expected.dtype and not actual.dtype.kind == expected.dtype.kind == "f":
        return f"{name} has dtype {actual.dtype}, expected {expected.dtype}"
    actual_bounds, expected_bounds = (
        np.clip(leaf.bounds(), -_MAX_FINITE_BOUND, _MAX_FINITE_BOUND) for leaf in (actual, expected)
    )
    is_equal = np.isclose(actual_bounds, expected_bounds, _BOUND_TOLERANCE, 0).all(axis=0)
    if is_equal.all():
        return ""
    index = int(is_equal.argmin())
    subscripts = "".join(f"[{each}]" for each in np.unravel_index(index, expected.shape))
    actual_range, expected_range = (
        " to ".join(f"{bounds[index]:.7g}" for bounds in leaf.bounds())
        for leaf in (actual, expected)
    )
    return f"{name}{subscripts} ranges from {actual_range}, expected {expected_range}"
