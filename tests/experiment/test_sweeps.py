import math
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rlwire.experiment.config.study_file import read_study
from rlwire.glue.errors import RlwireError


def list_points(**table):
    study = read_study({"agents": {"sarsa": table}, "environments": {"acrobot": {}}})
    return [
        {key.removeprefix("agent."): value for key, value in agent.swept.items()}
        for agent in study.agents
    ]


def list_values(key, spec, **table):
    return [point["x"] for point in list_points(**{key: {"x": spec}}, **table)]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"log": [1e-4, 1e-2], "count": 5}, [1e-4, 0.0003162, 0.001, 0.003162, 0.01]),
        ({"linear": [-0.1, 0.2], "count": 4}, [-0.1, 0.0, 0.1, 0.2]),
        ({"linear": [0.9999, 0.9998], "count": 3}, [0.9999, 0.99985, 0.9998]),
        ({"log": [4, 65536], "count": 3, "integer": True}, [4, 512, 65536]),
        ({"linear": [1, 3], "count": 9, "integer": True}, [1, 2, 3]),
        (np.arange(3), [0, 1, 2]),
        (range(2), [0, 1]),
        ((None, 2), [None, 2]),
    ],
)
def test_grid_accepts_ranges_and_sequences(spec, expected):
    assert repr(list_values("grid", spec)) == repr(expected)


@given(st.floats(1e-9, 1e3), st.floats(1.001, 1e6), st.integers(2, 30))
def test_log_range_matches_numpy_and_nests_in_finer_range(low, ratio, count):
    actual = list_values("grid", {"log": [low, low * ratio], "count": count})
    np.testing.assert_allclose(actual, np.geomspace(low, low * ratio, count), rtol=5.1e-4)
    assert list_values("grid", {"log": [low, low * ratio], "count": 2 * count - 1})[::2] == actual


def test_together_is_crossed_with_grid():
    together = [{"order": 3, "alpha": 0.1}, {"order": 5, "alpha": 0.2}]
    assert list_points(together=together, grid={"lambda": [0, 1]}) == [
        {"order": 3, "alpha": 0.1, "lambda": 0},
        {"order": 3, "alpha": 0.1, "lambda": 1},
        {"order": 5, "alpha": 0.2, "lambda": 0},
        {"order": 5, "alpha": 0.2, "lambda": 1},
    ]


def test_random_search_samples_options_independently():
    search = {
        "a": {"log": [1e-4, 1]},
        "b": {"linear": [0, 1]},
        "c": {"linear": [1, 4], "integer": True},
        "d": ["x", "y"],
    }
    a, b, c, d = zip(*(p.values() for p in list_points(random=search, samples=1000)), strict=True)
    assert stats.kstest([-math.log10(x) / 4 for x in a], "uniform").pvalue > 0.01
    assert stats.kstest(b, "uniform").pvalue > 0.01
    assert stats.spearmanr(a, b).pvalue > 0.01
    pairs = Counter(zip(c, d, strict=True))
    assert set(pairs) == {(number, word) for number in (1, 2, 3, 4) for word in "xy"}
    assert stats.chisquare(list(pairs.values())).pvalue > 0.01


def test_random_search_keeps_samples_when_extended():
    spec = {"log": [1e-4, 1]}
    few = list_values("random", spec, samples=5)
    more = list_points(random={"a": [1, 2], "x": spec}, samples=9)
    assert [point["x"] for point in more[:5]] == few
    assert not set(list_values("random", spec, samples=5, search_seed=1)) & set(few)
    assert sorted(list_values("random", [1, 2], samples=50)) == [1, 2]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"grid": {"x": {"log": [1, 2]}}}, "agents.sarsa.grid.x needs count"),
        ({"grid": {"x": {"log": [-4, -1], "count": 3}}}, "both above 0"),
        ({"grid": {"x": {"linear": [1, 1], "count": 3}}}, "two different endpoints"),
        ({"grid": {"x": {"linear": [1, 2, 3], "count": 3}}}, "linear"),
        ({"grid": {"x": {"linear": [1], "count": 3}}}, "LOW, HIGH"),
        ({"grid": {"x": {"linear": [0, math.inf], "count": 3}}}, "finite"),
        ({"grid": {"x": {"linaer": [1, 2]}}}, "Did you mean linear?"),
        ({"grid": {"x": {"linear": [1, 2.5], "count": 2, "integer": True}}}, "must be integers"),
        ({"random": {"x": [1]}}, "samples = N"),
        ({"together": [{"x": 1}], "grid": {"x": [2]}}, "together.x is also under grid"),
        ({"together": {"x": [1, 2], "y": [3, 4]}}, "list of tables"),
        ({"grid": {name: range(100) for name in "abcdefgh"}}, "The limit is 10,000"),
        ({"grid": {"x": [object()]}}, "cannot be a object"),
        ({"use": object()}, "each run needs a new instance"),
    ],
)
def test_invalid_sweep_names_cause(table, cause):
    with pytest.raises(RlwireError, match=cause):
        list_points(**table)


def test_dict_study_copy_has_absolute_paths():
    agents = {"mine": {"use": "mine.py:Agent", "grid": {"x": np.array([0.5])}}}
    study = {"load": Path("old"), "steps": None, "agents": agents, "environments": {"room": {}}}
    assert tomllib.loads(read_study(study).text) == {
        "load": str(Path.cwd() / "old"),
        "agents": {"mine": {"use": f"{Path.cwd() / 'mine.py'}:Agent", "grid": {"x": [0.5]}}},
        "environments": {"room": {}},
    }
