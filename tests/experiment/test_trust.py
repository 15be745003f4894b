"""A directory from another user runs no code without --trust."""

import json
import shutil
from pathlib import Path

import pytest

from rlwire.experiment import report, resume
from rlwire.glue import signing
from rlwire.glue.errors import OptionError
from support import USER_COMPONENTS, get_case_spec

INLINE = {"picture": False, "in_process": True}


def sign_as_format_2(manifest):
    components = [
        config[role] for config in manifest["configs"] for role in ("agent", "environment")
    ]
    inputs = [(record["spec"], record["copies"], record["given"]) for record in components]
    message = [manifest["created"], manifest["settings"]["load"], inputs]
    return signing.sign(json.dumps(message, sort_keys=True).encode())


@pytest.fixture
def switch_signing_key(monkeypatch, tmp_path):
    return lambda: monkeypatch.setattr("platformdirs.user_state_path", lambda *_, **__: tmp_path)


@pytest.mark.parametrize(
    ("role", "change"),
    [
        ("environment", {"spec": "cmd:touch ran"}),
        ("environment", {"spec": "pipe:touch ran"}),
        ("environment", {"copies": ["cmd:touch ran"]}),
        ("environment", {"spec": "gym:mine:Task-v0"}),
        ("agent", {"spec": "mine.py:Agent"}),
        ("agent", {"pinned": {"basis": '"mine.py:Basis"'}}),
        ("agent", {"given": {"basis": '"mine.py:Basis"'}}),
    ],
    ids=str,
)
def test_resume_runs_nothing_from_edited_manifest(run, role, change):
    Path("mine.py").write_text("open('ran', 'w')")
    path = run("sarsa", "acrobot", runs=1, steps=2, out="out").folder / "experiment.json"
    manifest = json.loads(path.read_text())
    manifest["configs"][0][role] |= change
    path.write_text(json.dumps(manifest))
    with pytest.raises(OptionError, match="--trust"):
        resume("out", runs=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize("keeps_signature", [False, True])
def test_resume_refuses_code_in_recorded_options(run, keeps_signature):
    Path("marker.py").write_text("open('ran', 'w')")
    path = run("sarsa", "acrobot", runs=1, steps=2, out="out").folder / "experiment.json"
    manifest = json.loads(path.read_text())
    manifest |= {"format": 2, "migrated_from": 1}
    manifest["configs"][0]["agent"]["options"]["basis"] = "marker.py:f"
    manifest["signature"] = sign_as_format_2(manifest) if keeps_signature else None
    path.write_text(json.dumps(manifest))
    with pytest.raises(OptionError, match="--trust"):
        resume("out", runs=2)
    assert not Path("ran").exists()


def test_only_signer_resumes_code_without_trust(run, switch_signing_key):
    run("random", get_case_spec("Walk"), runs=1, episodes=1, out="first", **INLINE)
    shutil.move("first", "out")
    assert len(resume("out", runs=2, **INLINE).runs) == 2
    switch_signing_key()
    with pytest.raises(OptionError, match=r"cases\.py:Walk.*--trust"):
        resume("out", runs=3, **INLINE)
    assert len(resume("out", runs=3, trust=True, **INLINE).runs) == 3


def test_foreign_snapshots_need_trust_only_if_they_may_be_pickles(run, switch_signing_key):
    for name, env in (("ours", "acrobot"), ("gym", "gym:CartPole-v1")):
        run("sarsa", env, runs=1, episodes=2, snapshot_seconds=1e-9, out=name)
        assert list(Path(name).glob("snapshots/*/*"))
    switch_signing_key()
    assert len(resume("ours", episodes=3, picture=False).episodes) == 3
    with pytest.raises(OptionError, match=r"snapshots.*--trust"):
        resume("gym", episodes=3, picture=False)
    assert len(resume("gym", episodes=3, trust=True, picture=False).episodes) == 3


@pytest.mark.parametrize("saved", [False, True])
def test_report_replays_only_saved_agents_and_keeps_their_files(run, saved):
    agent = f"{USER_COMPONENTS}:LoggingAgent"
    run(
        agent,
        "mountain-car",
        runs=1,
        episodes=1,
        max_steps=5,
        save_agents=saved,
        out="out",
        **INLINE,
    )
    Path("agent.log").write_text("what training wrote")
    report("out", out="page")  # One's own directory needs no --trust.
    assert Path("agent.log").read_text() == "what training wrote"
    assert any("values" in path.name for path in Path("page").rglob("*.png")) == saved


def test_own_format_2_directory_resumes_without_trust(run):
    path = (
        run("random", get_case_spec("Walk"), runs=1, episodes=1, **INLINE).folder
        / "experiment.json"
    )
    manifest = json.loads(path.read_text()) | {"format": 2}
    path.write_text(json.dumps(manifest | {"signature": sign_as_format_2(manifest)}))
    assert len(resume(path.parent, runs=2, **INLINE).runs) == 2


def test_format_2_signature_does_not_cover_code_in_a_served_agents_options(run):
    results = run("sarsa", "mountain-car", runs=1, steps=5, save_agents=True, **INLINE)
    path = results.folder / "experiment.json"
    manifest = json.loads(path.read_text()) | {"format": 2}
    agent = manifest["configs"][0]["agent"]
    agent["spec"] = "127.0.0.1:1"  # A replay names the built-in, and never connects.
    manifest["signature"] = sign_as_format_2(manifest)
    agent["options"]["basis"] = "marker.py:Basis"
    path.write_text(json.dumps(manifest))
    Path("marker.py").write_text("open('imported', 'w').close()")
    assert "--trust" in report(results.folder, out="page").page.read_text()
    assert not Path("imported").exists()


def test_report_runs_no_code_from_another_users_directory(run, switch_signing_key):
    agent = f"{USER_COMPONENTS}:LoggingAgent"
    run(agent, "mountain-car", runs=1, steps=5, save_agents=True, out="out", **INLINE)
    switch_signing_key()
    assert "--trust" in report("out", out="page").page.read_text()
    assert not any("values" in path.name for path in Path("page").rglob("*.png"))
