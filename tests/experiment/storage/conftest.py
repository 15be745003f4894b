import itertools

import pytest

from support.storage import add_rows, create_manifest, finish_run, open_writer


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def writer(directory):
    """A writer that has begun a new experiment."""
    with open_writer(directory) as writer:
        writer.begin(create_manifest())
        yield writer


@pytest.fixture
def finished_directory(directory):
    """Results in which every run has three episodes, and a snapshot after the second."""
    with open_writer(directory) as writer:
        writer.begin(create_manifest())
        for key in itertools.product(range(2), range(3)):
            add_rows(writer, key, range(2))
            writer.add_snapshot(*key, b"after two episodes")
            finish_run(writer, key, [2])
        writer.save_manifest(create_manifest("finished"))
    return directory
