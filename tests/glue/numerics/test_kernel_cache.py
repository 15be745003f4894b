"""A compiled kernel is reused exactly when nothing that it depends on has changed."""

import json
import os
import subprocess
import sys

import numba
import pytest

from rlwire.glue.numerics.kernel_cache import acquire_compile_notice

CALLEE_SOURCE = """
from rlwire.glue.numerics.compilation import inline
import constants

@inline
def transform(x):
    return x * {factor} + constants.OFFSET
"""
PROGRAM_SOURCE = """
import json
{setup}
from rlwire.glue.numerics.compilation import kernel
from callee import transform

@kernel
def call_transform(x):
    return transform(x)

results = [call_transform(10), call_transform(0.5)]
print(json.dumps(dict(results=results, cache_hits=sum(call_transform.stats.cache_hits.values()))))
"""
COMPILED = {"results": [20, 1.0], "cache_hits": 0}
CACHED = {"results": [20, 1.0], "cache_hits": 2}


@pytest.fixture
def start_checkout(tmp_path, tmp_path_factory):
    """Write a program to a new directory and start it. All of a test's programs share a cache."""

    def start(factor=2, offset=0, setup=""):
        directory = tmp_path_factory.mktemp("checkout")
        (directory / "constants.py").write_text(f"OFFSET = {offset}")
        (directory / "callee.py").write_text(CALLEE_SOURCE.format(factor=factor))
        (directory / "program.py").write_text(PROGRAM_SOURCE.format(setup=setup))
        return subprocess.Popen(
            [sys.executable, "-B", directory / "program.py"],
            env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
            stdout=subprocess.PIPE,
            text=True,
        )

    return start


def read_output(process):
    stdout, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(stdout)


@pytest.mark.slow
def test_concurrent_checkouts_populate_shared_cache(start_checkout):
    for process in [start_checkout(), start_checkout()]:
        assert read_output(process)["results"] == [20, 1.0]
    assert read_output(start_checkout()) == CACHED


@pytest.mark.slow
def test_changed_callee_or_constant_invalidates_cache(start_checkout):
    assert read_output(start_checkout()) == COMPILED
    assert read_output(start_checkout(factor=3)) == {"results": [30, 1.5], "cache_hits": 0}
    assert read_output(start_checkout(offset=1)) == {"results": [21, 2.0], "cache_hits": 0}


@pytest.mark.slow
def test_corrupt_cache_file_is_ignored(start_checkout, tmp_path):
    assert read_output(start_checkout()) == COMPILED
    for path in (tmp_path / "cache/rlwire").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert read_output(start_checkout()) == COMPILED


@pytest.mark.slow
def test_failed_write_leaves_no_file(start_checkout, tmp_path):
    setup = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert read_output(start_checkout(setup=setup)) == COMPILED
    assert not list((tmp_path / "cache/rlwire").iterdir())


@pytest.mark.slow
def test_kernels_run_without_cache_directory(start_checkout, tmp_path):
    (tmp_path / "cache").touch()
    assert read_output(start_checkout()) == COMPILED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "is_cache_populated"),
    [
        ("from numba.core.compiler import CompileResult; del CompileResult._rebuild", True),
        ("from numba.core.compiler import CompileResult; del CompileResult._reduce", False),
        ("from numba.core.cpu import CPUTargetOptions; del CPUTargetOptions.__base__._nrt", False),
    ],
)
def test_kernels_run_without_private_numba_attribute(start_checkout, setup, is_cache_populated):
    if is_cache_populated:
        assert read_output(start_checkout()) == COMPILED
    assert read_output(start_checkout(setup=setup)) == COMPILED


def test_compile_notice_is_acquired_once(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [acquire_compile_notice(), acquire_compile_notice()] == [True, False]
