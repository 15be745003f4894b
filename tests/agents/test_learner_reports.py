"""How `fitted-q` is ranked, and how a rule that does not compile is reported."""

import numpy as np
import pytest

from rlwire.analysis.summary import format_summary
from rlwire.experiment import run_study
from rlwire.glue.errors import UserCodeError
from rlwire.glue.numerics.binding import step_kernel


def summarize_study(output_directory, **settings):
    study = {"agents": {"sarsa": {}, "fitted-q": {}}, "environments": {"room": {}}}
    study |= {"runs": 1, "steps": 50, "max_steps": 20, **settings}
    return format_summary(run_study(study, out=output_directory, workers=1, picture=False))


def test_ranking_with_fitted_q_scores_greedy_policies(tmp_path):
    summary = summarize_study(tmp_path / "out")
    assert "mean evaluation return" in summary
    assert "--evaluate" not in summary


def test_ranking_without_evaluation_says_that_fitted_q_explores(tmp_path):
    assert "Add --evaluate 10" in summarize_study(tmp_path / "out", evaluate=0)


def clip_scalar(lanes, values):
    values[0] = np.clip(values[0], -1, 1)


def allocate_array(lanes, values):
    values[0] = np.zeros(3)[0]


def call_unsupported_function(lanes, values):
    values[0] = np.einsum("i->", values)


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (clip_scalar, "np.clip"),
        (allocate_array, "np.zeros"),
        (call_unsupported_function, "np.einsum"),
    ],
)
def test_compile_error_is_one_line_that_quotes_the_call(function, call):
    with pytest.raises(
        UserCodeError, match=rf"test_learner_reports.py, line \d+ .*{call}"
    ) as error:
        step_kernel(function).bind(np.zeros(1))
    assert "\n" not in str(error.value)
