"""Writes task specs that the strictest of RL-Glue's parsers accept."""

import itertools
import re
from collections.abc import Iterator

from rlwire.glue.errors import ProtocolError
from rlwire.glue.spaces import Layout, Leaf
from rlwire.glue.task import Task
from rlwire.programs.rlglue.task_spec_parser import MAX_INT, VERSION
from rlwire.programs.rlglue.values import ArrayLayout, iterate_bounds

# The key of the task's note that holds a program's own spec, with one character for each byte.
TASK_SPEC_NOTE = "rlglue_task_spec"

_MAX_DOUBLE_BOUND = 1e15  # A larger bound, such as float32's maximum, means no bound.
_KEYWORDS_AND_NUMBERS = re.compile(r"(?:[A-Z0-9\s\0().,+-]|(?<=[0-9.])e|inf(?:inity)?\b)*+")


def format_task_spec(task: Task) -> bytes:
    """Return the spec that `task` was parsed from, unchanged, or else a version 3 spec for it."""
    if TASK_SPEC_NOTE in task.notes:
        return task.notes[TASK_SPEC_NOTE].encode("latin-1", "replace")
    reward_bounds = (
        repr(float(bound)) if abs(bound) < _MAX_DOUBLE_BOUND else "UNSPEC"
        for bound in (task.min_reward, task.max_reward)
    )
    return (
        f"VERSION {VERSION} PROBLEMTYPE {'continuing' if task.continuing else 'episodic'} "
        f"DISCOUNTFACTOR {float(task.discount)!r} "
        f"OBSERVATIONS {_format_space(task.observations, 'observation')} "
        f"ACTIONS {_format_space(task.actions, 'action')} "
        f"REWARDS ({' '.join(reward_bounds)}) EXTRA written by rlwire"
    ).encode()


def check_no_code(task_spec: bytes) -> None:
    """Refuse a spec that could run as code: RL-Glue's Python parser passes ranges to `eval`."""
    before_extra = task_spec.decode("latin-1").partition("EXTRA")[0]
    body = re.sub(r"PROBLEMTYPE\s+[A-Za-z-]+\s", "", before_extra.replace(VERSION, "", 1), count=1)
    if VERSION.encode() in task_spec and not _KEYWORDS_AND_NUMBERS.fullmatch(body):
        raise ProtocolError(
            f"the task spec {before_extra!r:.200} has more than keywords and numbers before "
            "EXTRA. RL-Glue's Python parser could run it as code, so it is not forwarded."
        )


def _format_space(layout: Layout, label: str) -> str:
    arrays = ArrayLayout(layout, label)
    tokens = []
    if arrays.int_leaves:
        tokens += ["INTS", *_format_ranges(arrays.int_leaves, int, MAX_INT + 1)]
    if arrays.double_leaves:
        tokens += ["DOUBLES", *_format_ranges(arrays.double_leaves, float, _MAX_DOUBLE_BOUND)]
    if arrays.char_leaves:
        tokens += ["CHARCOUNT", str(arrays.char_count)]
    return " ".join(tokens)


def _format_ranges(leaves: list[Leaf], number_type: type, limit: float) -> Iterator[str]:
    """Yield a range for each sequence of equal bounds. A magnitude of `limit` means no bound."""
    for (low, high), group in itertools.groupby(iterate_bounds(leaves)):
        low_token = "NEGINF" if low < 0 else "UNSPEC"
        high_token = "POSINF" if high > 0 else "UNSPEC"
        if abs(low) < limit:
            low_token = repr(number_type(low))
        if abs(high) < limit:
            high_token = repr(number_type(high))
        repeat_count = sum(1 for _ in group)
        prefix = f"{repeat_count} " if repeat_count > 1 else ""
        yield f"({prefix}{low_token} {high_token})"
