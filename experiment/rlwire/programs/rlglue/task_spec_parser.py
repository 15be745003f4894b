"""Parses task specs of versions 3 and 2, as real programs write them. Nothing is evaluated."""

import math
import re
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlwire.glue import limits
from rlwire.glue.arrays import Floats
from rlwire.glue.errors import ProtocolError
from rlwire.glue.spaces import Space
from rlwire.glue.task import Task
from rlwire.programs.rlglue.frames import MAX_COUNT

VERSION = "RL-Glue-3.0"
CHARS_KEY = "chars"  # The key of the one subspace that is sent as chars.
MAX_INT = 2**31 - 1

_MAX_SPEC_LENGTH = 2 * limits.MIB
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]++\.?+|\.[0-9])[0-9]*+(?:E[-+]?[0-9]++)?|INF(?:INITY)?)")
_RANGES = r"(?:\s*+\([^()]*+\))*+"
_SPACE = re.compile(
    rf"(?:\s*+INTS(?P<ints>{_RANGES}))?"
    rf"(?:\s*+DOUBLES(?P<doubles>{_RANGES}))?"
    r"(?:\s*+CHARCOUNT\s++(?P<chars>[0-9]++))?\s*+"
)
_SECTIONS = ("PROBLEMTYPE", "DISCOUNTFACTOR", "OBSERVATIONS", "ACTIONS", "REWARDS")


class TaskSpecError(ProtocolError):
    """A task spec cannot be parsed. The message is a clause to follow "because"."""


class _Range(NamedTuple):
    repeat_count: int
    low: float
    high: float

    @property
    def is_empty(self) -> bool:
        return not (self.low <= self.high and self.low < math.inf and self.high > -math.inf)


def parse_task_spec(text: str) -> Task:
    """Return the task that `text` describes, or raise TaskSpecError."""
    if len(text) > _MAX_SPEC_LENGTH:
        raise TaskSpecError(f"it is longer than {limits.format_mib(_MAX_SPEC_LENGTH)}")
    text = text.strip(" \t\r\n\0")
    if re.match(r"2(\.0*)?:", text):
        return _parse_version_2(text.upper())
    keyword, version, body, *_ = [*text.split(maxsplit=2), "", "", ""]
    if keyword.upper() != "VERSION":
        raise TaskSpecError(f"{text!r:.60} is free text" if text else "it is empty")
    if version.upper() != VERSION.upper():
        raise TaskSpecError(f"its version, {version!r:.60}, is private")
    return _parse_version_3(body.upper())


def _parse_version_3(text: str) -> Task:
    before_extra = re.split(r"\bEXTRA", text, maxsplit=1)[0]
    leading_text, *tokens = re.split(rf"\b({'|'.join(_SECTIONS)})\b", before_extra)
    sections = dict(zip(tokens[::2], map(str.strip, tokens[1::2]), strict=True))
    if leading_text or 2 * len(sections) < len(tokens):
        raise TaskSpecError(f"it must have the sections {', '.join(_SECTIONS)}, once each")
    discount = _parse_number(sections.get("DISCOUNTFACTOR", "1"))
    if not 0 <= discount <= 1:
        raise TaskSpecError(f"its discount, {discount:g}, is not from 0 to 1")
    return Task(
        _parse_version_3_space(sections.get("OBSERVATIONS", ""), "observations"),
        _parse_version_3_space(sections.get("ACTIONS", ""), "actions"),
        discount,
        *_parse_reward_bounds(sections.get("REWARDS", "").strip("()").split()),
        continuing=sections.get("PROBLEMTYPE") in ("CONTINUING", "NON-EPISODIC"),
    )


def _parse_version_3_space(text: str, label: str) -> Space:
    if not (match := _SPACE.fullmatch(text)):
        raise TaskSpecError(
            f"its {label}, {text!r:.60}, are not INTS, DOUBLES and CHARCOUNT with their ranges"
        )
    int_ranges = _parse_ranges(match["ints"] or "")
    double_ranges = _parse_ranges(match["doubles"] or "")
    return _create_space(int_ranges, double_ranges, _parse_count(match["chars"] or "0"), label)


def _parse_version_2(text: str) -> Task:
    fields = ["".join(field.split()) for field in text.split(":", 5)]
    _, problem_type, observations, actions, rewards, *_ = [*fields, "", "", ""]
    if len(fields) < 4 or problem_type not in ("E", "C"):
        raise TaskSpecError("version 2 must continue with e or c, observations and actions")
    reward_range = rewards.strip("[]") if rewards.startswith("[") else ""
    return Task(
        _parse_version_2_space(observations, "observations"),
        _parse_version_2_space(actions, "actions"),
        1.0,
        *_parse_reward_bounds(reward_range.split(",") if reward_range else []),
        continuing=problem_type == "C",
    )


def _parse_version_2_space(text: str, label: str) -> Space:
    count, *lists = text.split("_")
    types, *ranges = [item.strip("[]").split(",") for item in lists] or [[]]
    if not (_parse_count(count) == len(types) == len(ranges) and {"I", "F"}.issuperset(types)):
        raise TaskSpecError(f"its {label} need one type, i or f, and one range each")
    ranges_by_type: dict[str, list[_Range]] = {"I": [], "F": []}
    for type_letter, bounds in zip(types, ranges, strict=True):
        tokens = ["", ""] if bounds == [""] else bounds
        ranges_by_type[type_letter].append(_parse_range(["1", *tokens]))
    return _create_space(ranges_by_type["I"], ranges_by_type["F"], 0, label)


def _parse_reward_bounds(tokens: list[str]) -> tuple[float, float]:
    """Reward bounds are advisory, so an empty range is treated as unknown."""
    bounds = _parse_range(tokens or ["", ""])
    return (-math.inf, math.inf) if bounds.is_empty else (bounds.low, bounds.high)


def _parse_ranges(text: str) -> list[_Range]:
    return [_parse_range(content.split()) for content in re.findall(r"\(([^)]*)\)", text)]


def _parse_range(tokens: list[str]) -> _Range:
    if len(tokens) not in (2, 3):
        raise TaskSpecError(f"a range must have 2 or 3 items, not {len(tokens)}")
    *count_tokens, low_token, high_token = tokens
    low = _parse_bound(low_token, -math.inf)
    high = _parse_bound(high_token, math.inf)
    return _Range(_parse_count(*count_tokens) if count_tokens else 1, low, high)


def _parse_bound(token: str, default: float) -> float:
    return default if token in ("", "UNSPEC") else _parse_number(token)


def _parse_number(token: str) -> float:
    token = {"NEGINF": "-INF", "POSINF": "INF"}.get(token, token)
    if not _NUMBER.fullmatch(token):
        raise TaskSpecError(f"{token!r:.40} is not a number")
    return float(token)


def _parse_count(token: str) -> int:
    count = _parse_number(token)
    if not (0 <= count <= MAX_COUNT and count.is_integer()):
        raise TaskSpecError(f"a count must be an integer up to {MAX_COUNT:,}, not {token:.40}")
    return int(count)


def _create_space(
    int_ranges: list[_Range], double_ranges: list[_Range], char_count: int, label: str
) -> Space:
    subspaces: dict[str, Space] = {}
    low, high = _expand_ranges(int_ranges, label)
    if low.size:
        subspaces["ints"] = _create_int_space(np.ceil(low), np.floor(high), label)
    low, high = _expand_ranges(double_ranges, label)
    if low.size:
        subspaces["doubles"] = spaces.Box(low, high, dtype=np.float64)
    if char_count:
        subspaces[CHARS_KEY] = spaces.Box(0, 255, (char_count,), np.uint8)
    if not subspaces:
        raise TaskSpecError(f"it describes no {label}")
    if len(subspaces) == 1 and not char_count:
        return next(iter(subspaces.values()))
    return spaces.Dict(list(subspaces.items()))  # Unlike a dict, a list keeps its order.


def _expand_ranges(ranges: list[_Range], label: str) -> tuple[Floats, Floats]:
    """Return the lower bound and the upper bound of each element."""
    repeat_counts = np.array([bounds.repeat_count for bounds in ranges], int)
    if repeat_counts.sum() > MAX_COUNT:
        raise TaskSpecError(f"its {label} have more than {MAX_COUNT:,} numbers of one type")
    for bounds in ranges:
        if bounds.repeat_count and bounds.is_empty:
            raise TaskSpecError(
                f"its {label} have the empty range {bounds.low:g} to {bounds.high:g}"
            )
    low = np.array([bounds.low for bounds in ranges], float)
    high = np.array([bounds.high for bounds in ranges], float)
    return low.repeat(repeat_counts), high.repeat(repeat_counts)


def _create_int_space(low: Floats, high: Floats, label: str) -> Space:
    if (np.maximum(low, -MAX_INT - 1) > np.minimum(high, MAX_INT)).any():
        raise TaskSpecError(f"its {label} have a range of INTS with no int in it")
    # A bound at an int's own limit means no bound, and a basis that scales must see it as none.
    int64 = np.iinfo(np.int64)
    int_low = np.where(low > -MAX_INT, low.clip(-MAX_INT).astype(np.int64), int64.min)
    int_high = np.where(high < MAX_INT, high.clip(None, MAX_INT).astype(np.int64), int64.max)
    if (int_high.astype(float) - int_low >= MAX_INT).any():
        return spaces.Box(int_low, int_high, dtype=np.int64)
    counts = int_high - int_low + 1
    if counts.size == 1:
        return spaces.Discrete(counts.item(), start=int_low.item())
    return spaces.MultiDiscrete(counts, start=int_low)
