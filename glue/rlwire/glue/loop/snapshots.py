"""The format of a run's snapshot: a CRC-32, a JSON header, and length-prefixed sections."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from rlwire.glue.arrays import Array, Batch
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.plan import Budget

FORMAT = 2
_CHECKSUM_BYTES = 4
_LENGTH_BYTES = 8

# What decoding a malformed snapshot can raise. `OptionError` is a `ValueError`.
DECODE_ERRORS = (ValueError, LookupError, TypeError, OverflowError)


@dataclass(frozen=True)
class SnapshotHeader:
    """The conditions under which a run may resume from a snapshot.

    Attributes:
        budget: The budget of the plan that took the snapshot.
        depends_on_budget: Whether the run so far depends on any field of `budget`.
        depends_on_step_budget: Whether the agent may depend on `budget.steps`.
        timestep_count: The number of timesteps after the snapshot that `digest` covers.
        digest: The digest of those timesteps, which a restored run must reproduce.
        step_count: The training steps before the snapshot.
    """

    budget: Budget
    depends_on_budget: bool
    depends_on_step_budget: bool
    timestep_count: int = 0
    digest: int = 0
    step_count: int = 0

    def check_budget(self, budget: Budget) -> None:
        """Raise `OptionError` unless a run with `budget` can resume from the snapshot."""
        saved = self.budget
        is_extension = (
            budget.max_steps == saved.max_steps
            and budget.steps >= saved.steps
            and budget.episodes >= saved.episodes
            and not self.depends_on_budget
            and (budget.steps == saved.steps or not self.depends_on_step_budget)
        )
        if budget != saved and not is_extension:
            raise OptionError(f"the snapshot has {saved}, but this run has {budget}.")


@dataclass(frozen=True)
class RunSnapshot:
    """A header, and the serialized state of each session and hook, by name."""

    header: SnapshotHeader
    sections: Mapping[str, bytes | memoryview]

    def encode(self) -> bytes:
        """Return the value of `Snapshot.data`."""
        fields = vars(self.header) | {
            "budget": vars(self.header.budget),
            "format": FORMAT,
            "sections": list(self.sections),
        }
        chunks = list(_add_length_prefixes([json.dumps(fields).encode(), *self.sections.values()]))
        checksum = 0
        for chunk in chunks:
            checksum = zlib.crc32(chunk, checksum)
        return b"".join([checksum.to_bytes(_CHECKSUM_BYTES, "little"), *chunks])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Parse `data` without copying its sections. Raise one of DECODE_ERRORS if it is bad."""
        body = memoryview(data)[_CHECKSUM_BYTES:]
        if zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little") != data[:_CHECKSUM_BYTES]:
            raise OptionError("the snapshot is corrupt: its checksum does not match its contents.")
        encoded_fields, *sections = split_sections(body)
        fields = dict(json.loads(bytes(encoded_fields)))
        if (version := fields.pop("format")) != FORMAT:
            raise OptionError(f"the snapshot has format {version}, expected {FORMAT}.")
        names = fields.pop("sections")
        header = SnapshotHeader(Budget(**fields.pop("budget")), **fields)
        return cls(header, dict(zip(names, sections, strict=True)))


def is_compatible(snapshot: bytes, budget: Budget) -> bool:
    """Return whether `snapshot` is well-formed, and a run with `budget` can resume from it."""
    try:
        RunSnapshot.decode(snapshot).header.check_budget(budget)
    except DECODE_ERRORS:
        return False
    return True


def read_step_count(snapshot: bytes) -> int:
    """Return the training steps before `snapshot`, or 0 if it cannot be decoded."""
    try:
        return int(RunSnapshot.decode(snapshot).header.step_count)
    except DECODE_ERRORS:
        return 0


def join_sections(sections: Iterable[bytes]) -> bytes:
    """Concatenate `sections`, each prefixed with its length."""
    return b"".join(_add_length_prefixes(sections))


def _add_length_prefixes(sections: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    for section in sections:
        yield len(section).to_bytes(_LENGTH_BYTES, "little")
        yield section


def split_sections[Data: (bytes, memoryview)](data: Data) -> list[Data]:
    """Return the sections of a result of `join_sections`."""
    sections = []
    end = 0
    while end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        sections.append(data[start:end])
    return sections


def serialize_record(records: Array, lane: int) -> bytes:
    """Return the bytes of `records[lane]`, in a structured array."""
    return records[lane : lane + 1].tobytes()


def deserialize_record(records: Array, lane: int, data: bytes) -> None:
    """Set `records[lane]` from a result of `serialize_record`."""
    (records[lane],) = np.frombuffer(data, records.dtype)


def serialize_lane(batch: Batch, lane: int) -> bytes:
    """Return the bytes of row `lane` of each array in `batch`."""
    return join_sections(
        leaf[lane].encode() if leaf.dtype.hasobject else leaf[lane].tobytes() for leaf in batch
    )


def deserialize_lane(batch: Batch, lane: int, data: bytes) -> None:
    """Set row `lane` of each array in `batch` from a result of `serialize_lane`."""
    for leaf, section in zip(batch, split_sections(data), strict=True):
        if leaf.dtype.hasobject:
            leaf[lane] = section.decode()
        else:
            leaf[lane] = np.frombuffer(section, leaf.dtype).reshape(leaf.shape[1:])
