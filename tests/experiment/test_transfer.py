"""Studies whose agents have their own `load`, and studies with held-out environments."""

import re
from pathlib import Path

import pytest

from rlwire.experiment import load, report, resume, run_study
from rlwire.glue.errors import OptionError
from support import run_cli
from support.offline_components import get_spec

ARM = get_spec("FixedArm")
BANDIT = get_spec("TargetBandit")
SETTINGS = {"in_process": True, "picture": False}


def get_mean_returns(results, table="episodes"):
    rows = getattr(results, table)
    return {
        config.label: rows["return"][rows["config"] == config.config].mean()
        for config in results.configs
    }


@pytest.fixture
def transfer_study():
    agents = {"arm": {"use": ARM, "grid": {"arm": [1, 2]}}}
    study = {"runs": 3, "episodes": 2, "environments": {"task": {"use": BANDIT}}}
    run_study(study | {"agents": agents}, out="source", save_agents=True, **SETTINGS)
    return study | {
        "agents": {"fresh": {"use": ARM}, "pretrained": {"use": ARM, "load": "source#1"}},
        "environments": {"task": {"use": BANDIT, "options": {"target": 2}}},
    }


def test_only_the_agent_with_load_starts_from_saved_agents(transfer_study):
    results = run_study(transfer_study, out="transfer", **SETTINGS)
    assert get_mean_returns(results) == {"fresh": 0, "pretrained": 1}
    assert not set(results.manifest.seeds.environment) & set(
        load("source").manifest.seeds.environment
    )


@pytest.mark.slow
def test_report_compares_pretrained_and_fresh_agents(transfer_study):
    result = report(run_study(transfer_study, out="transfer", **SETTINGS), replay=False)
    (findings,) = result.findings
    assert [score.cohort.label for score in findings.group.ranking] == ["pretrained", "fresh"]
    assert "pretrained started from the agents in" in result.text


def test_resume_refuses_another_load_under_the_same_name(transfer_study):
    run_study(transfer_study, out="transfer", **SETTINGS)
    transfer_study["agents"]["pretrained"]["load"] = "source#0"
    with pytest.raises(OptionError, match="already hold pretrained"):
        resume("transfer", study=transfer_study, **SETTINGS)


@pytest.fixture
def held_out_study():
    """Arm 1 is best in training, and arm 2 would be best on the held-out environment `other`."""
    return {
        "runs": 2,
        "episodes": 2,
        "agents": {"arm": {"use": ARM, "grid": {"arm": [0, 1, 2]}}},
        "environments": {
            "training": {"use": BANDIT, "options": {"target": 1}},
            "scaled": {"use": BANDIT, "options": {"target": 1, "scale": 5}, "held_out": True},
            "other": {"use": BANDIT, "options": {"target": 2}, "held_out": True},
        },
    }


@pytest.mark.slow
def test_held_out_environments_evaluate_only_the_setting_chosen_in_training(held_out_study):
    results = run_study(held_out_study, out="study", **SETTINGS)
    assert {config.environment.label for config in results.configs} == {"training"}
    assert not len(results.held_out.episodes)
    expected = {"arm arm=1 on scaled": 5, "arm arm=1 on other": 0}
    assert get_mean_returns(results.held_out, "evaluation") == expected


@pytest.mark.slow
def test_resume_evaluates_again_only_if_the_agents_changed(held_out_study):
    run_study(held_out_study, out="study", **SETTINGS)
    assert resume("study", **SETTINGS).held_out.folder == Path("study/held-out")
    latest = resume("study", runs=3, **SETTINGS).held_out
    assert (latest.folder, len(latest.runs)) == (Path("study/held-out-2"), 6)
    assert len(load("study/held-out").runs) == 4


def test_resume_evaluates_again_after_held_out_code_is_edited(held_out_study):
    source = Path(BANDIT.rpartition(":")[0]).read_text()
    Path("bandit.py").write_text(source)
    held_out_study["environments"]["scaled"]["use"] = "bandit.py:TargetBandit"
    run_study(held_out_study, out="study", **SETTINGS)
    Path("bandit.py").write_text(source.replace("self.scale = scale", "self.scale = 2 * scale"))
    returns = get_mean_returns(resume("study", **SETTINGS).held_out, "evaluation")
    assert returns["arm arm=1 on scaled"] == 10


def test_held_out_environment_of_an_edited_directory_needs_trust():
    environments = {"random-chain": {}, "user": {"use": BANDIT, "held_out": True}}
    environments["random-chain"] = {"options": {"states": 1, "actions": 3}}
    study = {"runs": 1, "steps": 2, "agents": {"sarsa": {}}, "environments": environments}
    run_study(study, out="study", **SETTINGS)
    path = Path("study/experiment.json")
    path.write_text(path.read_text().replace("TargetBandit", "CompositeEnv"))
    with pytest.raises(OptionError, match="Add --trust"):
        resume("study", **SETTINGS)


@pytest.mark.parametrize(
    ("environments", "message"),
    [
        ({"acrobot": {"held_out": True}}, "every environment is held out"),
        ({"room": {}, "acrobot": {"held_out": True, "steps": 5}}, "takes no budget"),
        ({"room": {}, "acrobot": {"held_out": True, "options": {"x": 1}}}, "option"),
        (
            {"mountain-car": {}, "acrobot": {"held_out": True}},
            r"acrobot does not fit .* mountain-car: observation has shape \(4,\)",
        ),
    ],
)
def test_invalid_held_out_environment_is_refused_before_training(environments, message):
    with pytest.raises(OptionError, match=message):
        run_study({"agents": {"sarsa": {}}, "environments": environments}, out="study", **SETTINGS)
    assert not Path("study").exists()


def test_summary_ends_with_the_held_out_scores():
    Path("study.toml").write_text(
        "runs = 2\nepisodes = 1\nmax_steps = 7\n[agents.sarsa]\n[agents.random]\n"
        "[environments.mountain-car]\n"
        '[environments.rest]\nuse = "mountain-car"\noptions = {start = "rest"}\nheld_out = true\n'
    )
    output = run_cli("run", "study.toml", "--out", "study", "--no-picture").stdout
    _, held_out_summary = output.split("Held-out environments")
    assert "rest start=rest, evaluation only" in held_out_summary
    assert re.findall(r"(sarsa|random) +2 +(-7)", held_out_summary) == [
        ("sarsa", "-7"),
        ("random", "-7"),
    ]
