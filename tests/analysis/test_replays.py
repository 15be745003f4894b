"""The report's value surfaces and videos, and the code that it refuses to run for them."""

import json
import socket

import pytest
from PIL import Image

from rlwire.analysis.options import DEFAULT_OPTIONS
from rlwire.analysis.report.build import write_report
from rlwire.analysis.report.replays import Replay
from rlwire.experiment import report
from support import run_cli
from support.report_files import read_report_csv, read_report_text
from support.storage import read_files

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning"),
    pytest.mark.usefixtures("skip_rendering"),
]

MARKER_AGENT_SOURCE = """
import pathlib
pathlib.Path({marker!r}).touch()
class Agent:
    def __init__(self, observation_space, action_space, seed): pass
    def start(self, observation): return 0
    def step(self, reward, observation): return 0
    def end(self, reward, observation, terminated): pass
    def get_state(self): return b"weights"
    def set_state(self, state): pass
"""


@pytest.fixture
def import_marker(tmp_path):
    """The path of a file that mine.py creates when it is imported."""
    marker = tmp_path / "ran"
    (tmp_path / "mine.py").write_text(MARKER_AGENT_SOURCE.format(marker=str(marker)))
    return marker


def edit_manifest_component(results, role, **changes):
    path = results.folder / "experiment.json"
    manifest = json.loads(path.read_text())
    manifest["configs"][0][role] |= changes
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "save_agents", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["saved", "retrained"]
)
def test_report_video_matches_evaluation_episode(run, save_agents):
    results = run("sarsa", "mountain-car", runs=1, episodes=20, evaluate=1, save_agents=save_agents)
    (step_count,) = results.evaluation["steps"]
    expected = f"number 0: {step_count} steps, return -{step_count}"
    assert expected in read_report_text(report(results), "report.html")


def test_evaluation_only_results_are_scored_and_replayed(run):
    trained = run("sarsa", "room", runs=2, episodes=2, max_steps=20, save_agents=True)
    results = run("sarsa", "room", runs=2, max_steps=20, load=trained.folder, evaluate_only=True)
    written = report(results)
    (row,) = read_report_csv(written)
    assert float(row["mean"]) == results.evaluation["return"].mean()
    assert {"1-values-sarsa.png", "1-episode-sarsa.gif"} <= read_files(written.page.parent).keys()


@pytest.mark.slow
def test_registered_gymnasium_task_has_video(run, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    written = report(run("random", "gym:CartPole-v1", runs=1, episodes=1))
    with Image.open(written.page.with_name("1-episode-random.gif")) as gif:
        assert gif.n_frames > 3


@pytest.mark.slow
def test_unsigned_user_code_runs_only_with_trust(run, import_marker):
    settings = {"runs": 1, "episodes": 1, "max_steps": 5, "save_agents": True}
    results = run("mine.py:Agent", "mountain-car", **settings)
    import_marker.unlink()
    path = results.folder / "experiment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"signature": None}))
    assert "Add --trust" in report(results.folder).text
    assert not import_marker.exists()
    assert run_cli("report", results.folder, "--trust").returncode == 0
    assert import_marker.exists()
    assert list(results.folder.glob("report/*.gif"))


@pytest.mark.parametrize(
    ("role", "changes", "expected_hint"),
    [
        ("agent", {"spec": "cmd:touch ran"}, "--save-agents"),
        ("agent", {"given": {"basis": '"mine.py\\u003aAgent"'}}, "--save-agents"),
        ("environment", {"spec": "gym:mine:Task-v0"}, "Add --trust"),
    ],
    ids=["command", "basis file", "gymnasium module"],
)
def test_edited_manifest_runs_no_code(run, import_marker, role, changes, expected_hint):
    results = run("sarsa", "mountain-car", runs=1, episodes=1, max_steps=5)
    edit_manifest_component(results, role, **changes)
    assert expected_hint in report(results.folder).text
    assert not import_marker.exists()


def test_edited_manifest_opens_no_connection(run):
    results = run("sarsa", "mountain-car", runs=1, episodes=1, max_steps=5)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        edit_manifest_component(results, "environment", spec=f"{host}:{port}", name="simulator")
        assert "Add --trust" in report(results.folder).text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.slow
def test_served_builtin_is_compared_and_replayed_locally(run, shared):
    settings = {"runs": 2, "episodes": 1, "max_steps": 20}
    served = run("sarsa", shared("env", "acrobot"), **settings)
    written = report(served, run("sarsa", "acrobot", **settings))
    (findings,) = written.findings
    (comparison,) = findings.comparison_families[0].comparisons
    assert (comparison.pair_count, comparison.difference.mean) == (2, 0)
    assert len(list(written.page.parent.glob("*.gif"))) == 2


def test_replay_uses_selected_setting_of_sweep(simulated):
    simulated.add("a", [[2.0], [0.0]], {"x": 0}).add("a", [[1.0], [9.0]], {"x": 1})
    replayed_settings = []

    def start_replay(recorded_run):
        replayed_settings.append(recorded_run.config.swept)
        return Replay

    write_report([simulated.save()], None, DEFAULT_OPTIONS, start_replay)
    assert replayed_settings == [{"agent.x": 0}]
