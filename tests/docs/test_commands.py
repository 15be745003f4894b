"""Runs each page's code blocks from top to bottom.

A block whose first line is a comment with a file's name is saved under that name. Other Python
blocks and all shell blocks are run.
"""

import base64
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from examples.conftest import build_examples

import rlwire.cli
from rlwire.experiment import load
from support import ROOT, find_free_port

PAGES = [
    "README.md",
    "examples/README.md",
    "docs/tutorial.md",
    *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/how-to/*.md")),
    *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/learners/*.md")),
]
# Installation, a viewer that never exits, and a library that only `make test-libraries` has.
SKIPPED_COMMAND_PATTERN = re.compile(r"python3 -m venv|pip install|npm install|tensorboard |.*sb3:")


def read_code_blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


class PageRunner:
    """Runs code blocks, and keeps their background processes and last shell output."""

    def __init__(self, serve, monkeypatch):
        self.serve = serve
        self.monkeypatch = monkeypatch
        self.ports = {}
        self.background_processes = []
        self.shell_output = ""

    def run_block(self, language, text):
        if file := re.match(r"# (\w+\.\w+)\n", text):
            Path(file[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(self._substitute_free_ports(text), {"__name__": "__main__"})
        elif language == "sh":
            for command in [text] if "<<" in text else text.replace("\\\n", "").splitlines():
                if not SKIPPED_COMMAND_PATTERN.match(command):
                    self._run_command(self._substitute_free_ports(command))

    def _substitute_free_ports(self, text):
        return re.sub(
            r"(?:(?<=:)|(?<=lua ))500\d\b",
            lambda port: str(self.ports.setdefault(port[0], find_free_port())),
            text,
        )

    def _run_command(self, command):
        for language in re.findall(r"examples/(javascript|r|octave|lua)\b", command):
            build_examples(language)
        arguments = shlex.split(command, comments=True)
        if arguments[-1] == "&":
            self.background_processes.append(subprocess.Popen(arguments[:-1]))
        elif "--listen" in arguments:
            self.serve(*arguments[1:])
        elif arguments[0] == "rlwire":
            self._run_rlwire(arguments)
        elif shutil.which(arguments[0]):
            self.shell_output = subprocess.check_output(["bash", "-ec", command], text=True)
        else:
            pytest.skip(f"requires {arguments[0]}")

    def _run_rlwire(self, arguments):
        """Run the command in this process, which saves the time of importing rlwire."""
        self.monkeypatch.setattr(sys, "argv", arguments)
        signal_numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        handlers = {number: signal.getsignal(number) for number in signal_numbers}
        try:
            with pytest.raises(SystemExit) as exit_info:
                rlwire.cli.main()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        assert exit_info.value.code == 0, shlex.join(arguments)


@pytest.fixture
def runner(serve, monkeypatch):
    for directory in ("examples", "protos"):
        Path(directory).symlink_to(ROOT / directory)
    runner = PageRunner(serve, monkeypatch)
    yield runner
    for process in runner.background_processes:
        process.kill()
        process.wait()


def check_tutorial(blocks, runner, output):
    """The page's summary matches the output, allowing for another processor's rounding."""
    pattern = r"^return .*? (-[\d.]+) \["
    expected, actual = (
        re.findall(pattern, text, re.MULTILINE) for text in (blocks["text"], output)
    )
    np.testing.assert_allclose(np.double(actual[:3]), np.double(expected), rtol=0.1)
    assert "Held-out score" in output


def check_manual_session(blocks, runner, output):
    last_response = runner.shell_output[runner.shell_output.rindex("\n{") :]
    steps = [json.loads(text)["step"] for text in (last_response, blocks["json"])]
    numbers = [np.frombuffer(base64.b64decode(*step.pop("observations"))) for step in steps]
    np.testing.assert_allclose(*numbers)
    assert steps[0] == steps[1]


def check_added_components(blocks, runner, output):
    (directory,) = (path for path in Path("results").iterdir() if "levers" in path.name.lower())
    assert load(directory).episodes["return"].tolist() == [0, 1, 2, 2, 2] * 10


def check_driven_agent(blocks, runner, output):
    """The agent learns to reach the goal, well within the limit of 500 steps."""
    returns = np.double(re.findall(r"^episode \d+: return (.*)", output, re.MULTILINE))
    assert len(returns) == 10
    assert returns[5:].mean() > -300


PAGE_CHECKS = {
    "docs/how-to/drive-an-agent.md": check_driven_agent,
    "docs/tutorial.md": check_tutorial,
    "docs/how-to/other-languages.md": check_manual_session,
    "docs/how-to/add-a-component.md": check_added_components,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if {"sh", "python"} & dict(read_code_blocks(page)).keys()]
)
def test_page_commands_succeed(page, runner, capsys):
    for language, text in read_code_blocks(page):
        runner.run_block(language, text)
    if page in PAGE_CHECKS:
        PAGE_CHECKS[page](dict(read_code_blocks(page)), runner, capsys.readouterr().out)


@pytest.mark.parametrize("example", ["q_learning", "thermostat"])
def test_example_learns_with_its_documented_command(example, runner):
    command = (ROOT / f"examples/python/{example}.py").read_text().split('"""')[1]
    runner.run_block("sh", f"{command} --runs 2 --workers 1 --no-picture --out out")
    rows = load("out").episodes
    assert rows["return"][rows["episode"] == 0].mean() < -100
    assert rows["return"][rows["episode"] >= 80].mean() > -100
