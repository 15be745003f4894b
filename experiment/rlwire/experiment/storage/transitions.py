"""Recorded transitions: one NumPy file of records for each run, appended to as they arrive."""

import io
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from rlwire.glue.arrays import Array
from rlwire.glue.datasets import convert_to_columns
from rlwire.glue.task import Task, Transitions

MAX_HEADER_BYTES = 2**22  # The header names each part of the spaces.


def convert_to_records(task: Task, transitions: Transitions) -> Array:
    """Return `transitions` as a structured array, with a field for each part of the spaces."""
    columns = convert_to_columns(task, transitions)
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    records = np.empty(len(transitions.lanes), fields)
    for name, column in columns.items():
        records[name] = column
    return records


def append_records(path: Path, records: Array) -> None:
    """Append `records` to `path`. NumPy pads the header, so a larger count does not extend it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        data_offset = len(_encode_header(records, 0))
        count = max(file.seek(0, io.SEEK_END) - data_offset, 0) // records.itemsize
        file.seek(data_offset + count * records.itemsize)
        file.write(records.tobytes())
        file.seek(0)
        file.write(_encode_header(records, count + len(records)))


def truncate_records(path: Path, count: int) -> bool:
    """Keep the first `count` records. Return False if the file has fewer."""
    if not count:
        path.unlink(missing_ok=True)
        return True
    try:
        with path.open("r+b") as file:
            npy.read_magic(file)
            _, _, dtype = npy.read_array_header_2_0(file, max_header_size=MAX_HEADER_BYTES)
            size = file.tell() + count * dtype.itemsize
            if file.seek(0, io.SEEK_END) < size:
                return False
            file.seek(0)
            file.write(_encode_header(np.empty(0, dtype), count))
            file.truncate(size)
    except FileNotFoundError, ValueError:
        return False
    return True


def _encode_header(records: Array, count: int) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_2_0(
        header, npy.header_data_from_array_1_0(records) | {"shape": (count,)}
    )
    return header.getvalue()
