"""Sends a dataset to an agent's session in several requests, since it may exceed one message."""

from collections.abc import Iterator

from rlwire.glue import limits
from rlwire.glue.errors import ProtocolError
from rlwire.glue.protocol import codec
from rlwire.glue.task import Task, Transitions, concatenate_transitions
from rlwire.v1 import task_pb2

_CHUNK_BYTES = 2 * limits.MIB  # Most gRPC servers accept messages of up to 4 MiB by default.


def encode_chunks(dataset: Transitions, task: Task) -> Iterator[task_pb2.Transitions]:
    """Yield the transitions of `dataset` in order, with at least one in each message."""
    row_count = max(_CHUNK_BYTES // task.transition_bytes, 1)
    for start in range(0, len(dataset.rewards), row_count):
        yield codec.encode_transitions(dataset.select_rows(slice(start, start + row_count)))


class ChunkBuffer:
    """Reassembles the dataset of one session. `sender` names the client in errors."""

    def __init__(self, task: Task, sender: str) -> None:
        self._task = task
        self._sender = sender
        self._chunks: list[Transitions] = []
        self._row_count = 0
        self._dataset: Transitions | None = None

    def append_chunk(self, message: task_pb2.Transitions) -> None:
        """Decode and store the next transitions."""
        if self._dataset:
            raise ProtocolError(
                f"{self._sender} sent transitions after a lane had learned from the dataset, "
                "expected all of them first."
            )
        chunk = codec.decode_transitions(message, self._task, self._sender)
        self._row_count += len(chunk.rewards)
        limits.check_memory(self._row_count * self._task.transition_bytes, "the dataset")
        if len(chunk.rewards):
            self._chunks.append(chunk)

    def get_dataset(self) -> Transitions:
        """Return all the transitions. Each call returns the same object."""
        if self._dataset is None:
            if not self._chunks:
                raise ProtocolError(f"{self._sender} sent 0 transitions, expected at least 1.")
            self._dataset = concatenate_transitions(self._chunks)
            self._dataset.set_read_only()
            self._chunks.clear()
        return self._dataset
