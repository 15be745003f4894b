"""Sorts and groups a table's rows, which the files may hold in any order."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlwire.experiment.storage.tables import RunKey
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError

_CHUNK_ROW_COUNT = 2**15


def encode_run_keys(rows: Array) -> Array:
    """Return one integer for each row's (config, run), which sorts as that pair does."""
    codes: Array = rows["config"] << 32 | rows["run"]
    return codes


def select_runs(rows: Array, keys: Collection[RunKey]) -> Array:
    """Return a mask of the rows that belong to the runs in `keys`."""
    codes, inverse = np.unique(encode_run_keys(rows), return_inverse=True)
    is_selected = np.array([divmod(code, 2**32) in keys for code in codes.tolist()], bool)
    mask: Array = is_selected[inverse]
    return mask


def group_by_run(rows: Array) -> Iterator[tuple[RunKey, Array]]:
    """Yield each run's key and the ascending indices of its rows."""
    codes = encode_run_keys(rows)
    order = np.argsort(codes, kind="stable")
    unique_codes, starts = np.unique(codes[order], return_index=True)
    for code, indices in zip(unique_codes.tolist(), np.split(order, starts[1:]), strict=False):
        yield divmod(code, 2**32), indices


def merge_chunks(dtype: np.dtype[Any], chunks: list[Array], time_column: str) -> Array:
    """Return all rows sorted by configuration, run and `time_column`, and empty `chunks`."""
    rows = np.concatenate([np.empty(0, dtype), *chunks])
    chunks.clear()  # Otherwise the sort would hold three copies of the table.
    return rows[np.lexsort((rows[time_column], encode_run_keys(rows)))]


def count_earlier_duplicates(values: Array) -> Array:
    """Return, for each element of `values`, the number of equal elements before it."""
    order = np.argsort(values, kind="stable")
    sorted_values = values[order]
    counts = np.empty_like(order)
    counts[order] = np.arange(len(values)) - np.searchsorted(sorted_values, sorted_values)
    return counts


def sort_episode_chunks(
    chunks: Iterable[Array], get_run_indices: Callable[[Array], Array], run_count: int, path: Path
) -> Iterator[Array]:
    """Yield the rows of `chunks` with each run's episodes in ascending order.

    Rows that are already in order are streamed. Only the other runs' rows are held in memory.

    Args:
        chunks: Rows of the episodes table.
        get_run_indices: Maps rows to the indices of their runs, which are below `run_count`.
        run_count: The number of runs.
        path: The table's file, for the error message.

    Raises:
        OptionError: If an episode is repeated or missing.
    """
    next_episodes = np.zeros(run_count, np.int64)
    is_unsorted = np.zeros(run_count, bool)
    deferred_chunks: list[Array] = []

    def find_unexpected_rows(rows: Array, run_indices: Array) -> Array:
        expected = next_episodes[run_indices] + count_earlier_duplicates(run_indices)
        mask: Array = rows["episode"] != expected
        return mask

    for chunk in chunks:
        run_indices = get_run_indices(chunk)
        is_unsorted[run_indices[find_unexpected_rows(chunk, run_indices)]] = True
        if (is_deferred := is_unsorted[run_indices]).any():
            deferred_chunks.append(chunk[is_deferred])
            chunk = chunk[~is_deferred]
            run_indices = run_indices[~is_deferred]
        np.add.at(next_episodes, run_indices, 1)
        if len(chunk):
            yield chunk
    if not deferred_chunks:
        return
    rows = merge_chunks(deferred_chunks[0].dtype, deferred_chunks, "episode")
    if len(unexpected := rows[find_unexpected_rows(rows, get_run_indices(rows))]):
        row = unexpected[0]
        raise OptionError(
            f"{path} is damaged: in run {row['run']} of configuration {row['config']}, episode "
            f"{row['episode']} is repeated, or the one before it is missing."
        )
    yield from np.split(rows, range(_CHUNK_ROW_COUNT, len(rows), _CHUNK_ROW_COUNT))
