"""`--help` of `run` and `resume` groups the flags by topic."""

import pytest
from typer.testing import CliRunner

from rlwire.cli import app


def read_flags_by_topic(command):
    sections = CliRunner().invoke(app, [command, "--help"]).output.split("\n\n")[2:]
    return {
        title: [line.split()[0] for line in lines if line.startswith("  -")]
        for title, *lines in map(str.splitlines, sections)
    }


@pytest.mark.parametrize("command", ["run", "resume"])
def test_every_flag_but_help_has_a_topic(command):
    assert read_flags_by_topic(command)["Options:"] == ["-h,"]


def test_budget_flags_share_a_topic():
    assert read_flags_by_topic("resume")["Runs and budget:"] == ["--runs", "--episodes", "--steps"]
