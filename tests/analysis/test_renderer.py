"""The forked renderer. Each scenario runs in a new interpreter, which has no threads."""

import os
import subprocess
import sys

import pytest

from rlwire.experiment import report
from rlwire.glue.process.fork_safety import CAN_FORK
from rlwire.glue.waiting import wait_until
from support.processes import has_exited
from support.report_files import make_runs

pytestmark = pytest.mark.skipif(
    not CAN_FORK or os.process_cpu_count() == 1, reason="the renderer needs fork and a second core"
)

PRELUDE = """
import os, signal, sys, psutil
from rlwire.analysis.plots.renderer import fork_renderer, start_drawing
with fork_renderer():
    (renderer,) = psutil.Process().children()
"""


def run_with_renderer(*statements):
    script = PRELUDE + "".join(f"    {statement}\n" for statement in statements)
    command = [sys.executable, "-c", script]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.split()


def test_job_runs_in_renderer_until_it_is_killed():
    output = run_with_renderer(
        "print(start_drawing(os.getpid)() == renderer.pid)",
        "renderer.kill()",
        "print(start_drawing(os.getpid)() == os.getpid())",
    )
    assert output == ["True", "True"]


def test_renderer_exits_when_its_parent_is_killed():
    (pid,) = run_with_renderer(
        "print(renderer.pid, flush=True)", "os.kill(os.getpid(), signal.SIGKILL)"
    )
    assert wait_until(lambda: has_exited(int(pid)), 30)


@pytest.mark.slow
def test_command_writes_same_figures_as_python_call(simulated, tmp_path):
    simulated.add("a", make_runs(1, 2, 3), {"x": 0}).add("a", make_runs(2, 5, 4), {"x": 1})
    results = simulated.save()
    command = [sys.executable, "-m", "rlwire.cli", "report", results.folder, "--no-replay"]
    subprocess.run([*command, "--style", "ggplot"], check=True, stdout=subprocess.DEVNULL)
    report(results, out=tmp_path / "expected", replay=False, style="ggplot")
    expected_paths = [*tmp_path.glob("expected/*.png"), *tmp_path.glob("expected/*.pdf")]
    assert len(expected_paths) >= 4
    for path in expected_paths:
        assert (results.folder / "report" / path.name).read_bytes() == path.read_bytes()
