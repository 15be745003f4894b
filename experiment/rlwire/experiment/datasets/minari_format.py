"""Reads and writes local Minari datasets. Nothing is downloaded."""

import shutil
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.experiment.datasets.episodes import assemble_dataset, create_transitions, stack_leaf
from rlwire.experiment.datasets.recorded import Recording
from rlwire.glue.arrays import Array, Batch, concatenate, select
from rlwire.glue.datasets import Dataset
from rlwire.glue.errors import OptionError
from rlwire.glue.limits import check_memory
from rlwire.glue.spaces import Layout, Space
from rlwire.glue.task import MID, TERMINATED, TRUNCATED, Task, Transitions

# What Minari and its storage libraries raise for damaged data or an unsupported space.
_MINARI_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    OSError,
    AssertionError,
    ImportError,
    NotImplementedError,
)


def read_minari_dataset(dataset_id: str) -> Dataset:
    """Return every episode of the local dataset `dataset_id`."""
    name = f"minari:{dataset_id}"
    path = _get_dataset_path(dataset_id)
    if not path.is_dir():
        raise OptionError(
            f"there is no dataset {name} at {path}. Set MINARI_DATASETS_PATH, or download it with: "
            f"minari download {dataset_id}"
        )
    import minari
    from minari.dataset.minari_storage import MinariStorage

    try:
        metadata = MinariStorage.read_raw_metadata(path / "data")
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would read them by running the code that the dataset's `env_spec` names.
            raise ValueError("its metadata lacks observation_space or action_space")
        source = minari.load_dataset(dataset_id, download=False)
        task = Task(source.observation_space, source.action_space)
        check_memory(source.total_steps * task.transition_bytes, f"the dataset {name}")
        episodes = (episode for episode in source.iterate_episodes() if len(episode.rewards))
        return assemble_dataset(name, task, (_read_episode(each, task) for each in episodes))
    except OptionError:
        raise
    except _MINARI_ERRORS as error:
        raise OptionError(f"cannot read the dataset {name}: {_format_cause(error)}.") from None


def write_minari_dataset(recording: Recording, dataset_id: str) -> Path:
    """Write the episodes of `recording` as the new local dataset `dataset_id`. Return its path."""
    path = _get_dataset_path(dataset_id)
    if path.exists():
        raise OptionError(f"the Minari dataset {path} already exists. Use another name or version.")
    import minari

    task = recording.task
    agents = ", ".join(dict.fromkeys(config.agent.label for config in recording.configs))
    buffers: Any = (
        _create_buffer(episode, task)
        for run in recording.read_runs()
        for episode in _split_episodes(run)
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is (set to )?None")  # Optional metadata.
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                observation_space=task.observation_space,
                action_space=task.action_space,
                algorithm_name=agents,
                description=f"Recorded by rlwire on {recording.configs[0].environment.label}.",
                jpeg_encoding=False,  # It is lossy.
            )
    except BaseException as error:
        shutil.rmtree(path, ignore_errors=True)  # A partial dataset would look complete.
        if isinstance(error, _MINARI_ERRORS) and not isinstance(error, OptionError):
            raise OptionError(f"Minari cannot write {path}: {_format_cause(error)}.") from None
        raise
    return path


def _get_dataset_path(dataset_id: str) -> Path:
    if not find_spec("minari"):
        raise OptionError("a Minari dataset needs minari. Install rlwire with its minari extra.")
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except ValueError, TypeError:
        raise OptionError(
            f"got the Minari ID {dataset_id!r:.80}, expected NAME-vN or NAMESPACE/NAME-vN, such as "
            "acrobot/sarsa-v0."
        ) from None
    return Path(get_dataset_path(dataset_id))


def _format_cause(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _read_episode(episode: Any, task: Task) -> Transitions:
    observations = _read_batch(episode.observations, task.observations)
    return create_transitions(
        select(observations, slice(-1)),
        _read_batch(episode.actions, task.actions),
        episode.rewards,
        select(observations, slice(1, None)),
        episode.terminations,
        episode.truncations,
    )


def _read_batch(columns: Any, layout: Layout) -> Batch:
    """`columns` has the structure of the space, with an array in place of each leaf."""
    arrays = []
    for leaf in layout.leaves:
        column = columns
        for key in leaf.path:
            column = column[key]
        arrays.append(stack_leaf(leaf, column))
    return tuple(arrays)


def _split_episodes(transitions: Transitions) -> Iterator[Transitions]:
    ends = np.flatnonzero(transitions.step_types != MID) + 1
    for start, end in zip([0, *ends[:-1]], ends, strict=True):
        yield transitions.select_rows(slice(start, end))


def _create_buffer(episode: Transitions, task: Task) -> Any:
    from minari.data_collector import EpisodeBuffer

    first_observation = select(episode.observations, slice(1))
    observations = concatenate([first_observation, episode.next_observations])
    return EpisodeBuffer(
        observations=_write_batch(observations, task.observations),
        actions=_write_batch(episode.actions, task.actions),
        rewards=episode.rewards.tolist(),
        terminations=(episode.step_types == TERMINATED).tolist(),
        truncations=(episode.step_types == TRUNCATED).tolist(),
    )


def _write_batch(batch: Batch, layout: Layout) -> Any:
    columns = (leaf.values(array) for leaf, array in zip(layout.leaves, batch, strict=True))
    return _nest_columns(layout.space, columns)


def _nest_columns(space: Space, columns: Iterator[Array]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest_columns(subspace, columns) for key, subspace in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest_columns(subspace, columns) for subspace in space.spaces)
    column = next(columns)
    return column.tolist() if column.dtype.hasobject else column
