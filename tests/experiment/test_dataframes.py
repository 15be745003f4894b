"""`Results.to_dataframe`."""

import numpy as np
import pytest

import rlwire.experiment
from rlwire.glue.errors import OptionError

STUDY = {
    "runs": 2,
    "episodes": 1,
    "max_steps": 4,
    "agents": {
        "swept": {"use": "sarsa", "grid": {"alpha": [0.5, 0.25]}, "options": {"order": [1, 2]}},
        "fixed": {"use": "sarsa", "options": {"order": 1, "lambda": 0.125}},
        "random": {},
    },
    "environments": {"mountain-car": {"options": {"start": "rest"}}},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return rlwire.experiment.run_study(STUDY, out=tmp_path_factory.mktemp("study"), picture=False)


def test_each_row_has_its_labels_and_effective_options(results):
    frame = results.to_dataframe().query("run == 1")
    assert frame["label"].tolist() == ["swept alpha=0.5", "swept alpha=0.25", "fixed", "random"]
    assert frame["agent"].tolist() == ["swept", "swept", "fixed", "random"]
    default_alpha = results.configs[2].agent.options["alpha"]
    np.testing.assert_array_equal(frame["agent.alpha"], [0.5, 0.25, default_alpha, np.nan])
    assert frame["agent.order"].tolist()[:3] == ["[1, 2]", "[1, 2]", "1"]
    assert set(frame["environment.start"]) == {"rest"}


@pytest.mark.parametrize("table", ["episodes", "evaluation", "metrics", "runs"])
def test_columns_of_the_table_are_kept(results, table):
    rows = getattr(results, table)
    frame = results.to_dataframe(table)
    for name in rows.dtype.names:
        assert frame[name].tolist() == rows[name].tolist()


def test_unknown_table_is_refused(results):
    with pytest.raises(OptionError, match="Did you mean episodes"):
        results.to_dataframe("episode")
