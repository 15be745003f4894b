"""Agents that users write with PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlwire.glue.loop.events import Snapshot
from rlwire.glue.process.python_process import build_process_environment
from rlwire.glue.user_code import pickling
from support import ROOT, assert_same_rows
from support.plans import execute_run, get_column, get_metric

DQN_EXAMPLE = f"{ROOT}/examples/python/dqn.py:DQN"


@pytest.mark.slow
def test_dqn_example_resumes_with_same_loss_and_returns(monkeypatch):
    monkeypatch.setattr("rlwire.glue.loop.snapshot_schedule._TIME_SHARE", float("inf"))
    flags = {"steps": 1_200, "save_agents": True}
    events = execute_run(DQN_EXAMPLE, "gym:CartPole-v1", snapshot_seconds=1e-9, **flags)
    last_index = max(index for index, event in enumerate(events) if isinstance(event, Snapshot))
    resumed = events[:last_index] + execute_run(
        DQN_EXAMPLE, "gym:CartPole-v1", snapshot=events[last_index].data, **flags
    )
    assert 500 < sum(get_column(events[:last_index], "steps")) < 1_200
    assert get_metric(resumed, "loss") == get_metric(events, "loss") != []
    assert get_column(resumed) == get_column(events)


@pytest.mark.slow
def test_dqn_example_rows_are_independent_of_worker_count(run):
    flags = {"runs": 3, "steps": 600}
    serial = run(DQN_EXAMPLE, "gym:CartPole-v1", **flags)
    assert_same_rows(serial, run(DQN_EXAMPLE, "gym:CartPole-v1", workers=2, **flags))


@pytest.mark.slow
def test_late_import_of_pytorch_is_seeded_and_single_threaded(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    Path("late.py").write_text(
        "from support.cases import Agent\n"
        "class Late(Agent):\n"
        "    def end(self, reward):\n"
        "        import torch\n"
        "        print(torch.rand(1).item(), torch.get_num_threads())\n"
    )
    program = (
        f"import sys; sys.path.append({str(ROOT / 'tests')!r});"
        "from support.plans import PlannedRun, execute_run; from support.cases import Walk;"
        "[execute_run('late.py:Late', Walk, run=PlannedRun.from_seed(0, index), episodes=1)"
        " for index in (0, 1, 0)]"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=build_process_environment()
    )
    run_0, run_1, repeated_run_0 = output.splitlines()
    assert run_0 == repeated_run_0 != run_1
    assert run_0.endswith(b" 1")


def copy_by_pickling(value):
    return pickling.loads(pickling.dumps(value, {}), {})


def test_pickled_parameter_keeps_gradient():
    weights = torch.nn.Parameter(torch.ones(2))
    (weights * 3).sum().backward()
    assert copy_by_pickling(weights).grad.tolist() == [3, 3]


def test_pickled_view_shares_storage_with_its_base():
    base = torch.zeros(4)
    base_copy, view_copy = copy_by_pickling((base, base[2:]))
    view_copy.add_(1)
    assert base_copy.tolist() == [0, 0, 1, 1]


def test_tensor_with_autograd_graph_cannot_be_pickled():
    weights = torch.nn.Parameter(torch.ones(2))
    assert not pickling.can_pickle([weights.log()], {})
