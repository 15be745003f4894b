"""`report --only` and `--exclude`, and `rlwire ls`."""

import pytest

from rlwire.analysis.listing import format_listing
from rlwire.experiment import report
from rlwire.glue.errors import OptionError
from support import run_cli
from support.simulated import SimulatedResults


@pytest.fixture
def sweep(simulated):
    for order in ([3, 5], 7):
        simulated.add("sarsa", [[1.0], [2.0]], swept={"order": order})
    simulated.add("expected-sarsa", [[3.0], [4.0]])
    return simulated.add("random", [[5.0], [6.0]], env="other").save()


@pytest.mark.usefixtures("skip_rendering")
@pytest.mark.parametrize(
    ("patterns", "expected_configs"),
    [
        ({"only": "sarsa"}, {0, 1}),
        ({"only": ["other", "order=7"]}, {1, 3}),
        ({"only": "*sarsa", "exclude": "order=[3, 5]"}, {1, 2}),
        ({"exclude": ["task"]}, {3}),
    ],
)
def test_patterns_select_the_ranked_configurations(sweep, patterns, expected_configs):
    result = report(sweep, replay=False, **patterns)
    cohorts = [cohort for findings in result.findings for cohort in findings.group.cohorts]
    assert {cohort.config.config for cohort in cohorts} == expected_configs
    assert f"omit {4 - len(expected_configs)} of the 4 configurations" in result.text


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"exclude": "randon"}, "matches 'randon'. Did you mean random"),
        ({"only": "random", "exclude": "other"}, "leave no configuration"),
    ],
)
def test_pattern_without_effect_is_refused(sweep, patterns, message):
    with pytest.raises(OptionError, match=message):
        report(sweep, replay=False, **patterns)


def test_ls_lists_each_experiment_with_its_progress(tmp_path):
    (tmp_path / "results").mkdir()
    SimulatedResults(tmp_path / "a", record=True).add("sarsa", [[1.0, 2.0]] * 3).save()
    SimulatedResults(tmp_path / "results/b").add("td", [[1.0], [1.0, "failed"]], steps=9).save()
    _, first, second = run_cli("ls").stdout.splitlines()
    assert first.split()[0] == "a"
    assert first.split()[3:] == ["finished", "3/3", "2", "episodes", "transitions", "sarsa"]
    assert second.split()[0] == "results/b"
    assert second.split()[4:] == ["1/2", "9", "steps", "td"]


def test_ls_of_one_experiment_lists_its_configurations(simulated):
    simulated.add("a\x1b[2J", [[1.0], [1.0, "failed"]], steps=5).add("b", [[1.0]], steps=5)
    _, *rows = format_listing(simulated.save().folder).splitlines()
    assert [row.split() for row in rows] == [
        ["0", "a\\x1b[2J", "5", "steps", "1", "0", "1", "0"],
        ["1", "b", "5", "steps", "1", "0", "0", "1"],
    ]


def test_ls_continues_past_a_damaged_directory(sweep, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/experiment.json").write_text("{")
    _, broken, whole = format_listing(tmp_path).splitlines()
    assert "unreadable" in broken
    assert "8/8" in whole
