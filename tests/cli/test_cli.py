import inspect
import json
import os
import pty
import re
import subprocess
import sys

import pytest

from rlwire.cli import main
from rlwire.cli.flags import parse_option_flags
from rlwire.experiment.config.components import make_component
from rlwire.experiment.config.settings import FIELDS, with_keywords
from support import RLWIRE, find_free_port, get_case_spec, get_error_line, run_cli

PAIR = "run --agent sarsa --env acrobot"


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process, which is much quicker for many small cases."""

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["rlwire", *line.split()])
        monkeypatch.setattr("signal.signal", lambda *arguments: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        return subprocess.CompletedProcess(line, exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --agent sarssa --env acrobot", "Did you mean sarsa?"),
        ("run --agent sarsa --env mountain_car", "Did you mean mountain-car?"),
        ("run --agent sarsa --env CartPole-v1", "Did you mean gym:CartPole-v1?"),
        ("run --agent acrobot --env sarsa", "acrobot is an environment"),
        ("run --agent sarsa", "give --agent and --env"),
        ("run --agent sarsa --env 127.0.0.1:99999", "is not an address"),
        ("run --agent agent.py --env acrobot", "as in agent.py:Name"),
        ("run --agent cmd:no-such-program --env acrobot", "cannot start no-such-program"),
        ("run --agent cmd:false --env acrobot", "exited with status 1"),
        (f"{PAIR} -A lamda=0.5", "Did you mean lambda?"),
        (f"{PAIR} -A ordr=3", "Did you mean order?"),
        (f"{PAIR} -A lambda=1.5", "less than or equal to 1"),
        (f"{PAIR} -A alpha=0,1", "cannot take alpha"),
        (f"{PAIR} -A alpha=nan", "cannot take alpha"),
        (f"{PAIR} -A alpha=true", "cannot take alpha"),
        (f"{PAIR} -A traces=true_online", "Did you mean true-online?"),
        (f"{PAIR} -A basis=furier", "Did you mean fourier?"),
        (f"{PAIR} -A order=500", "MiB"),
        (f"{PAIR} -A order", "KEY=VALUE"),
        (f"{PAIR} -A order=3 alpha=0.1", "needs its own -A or -E"),
        (f"{PAIR} -E start=rset", "Did you mean rest?"),
        (f"{PAIR} --runs 0", "from 1 to 100,000"),
        (f"{PAIR} --env room", "the environment is specified 2 times"),
        (f"{PAIR} --evaluate-every 2 --evaluate-steps 9", "not both"),
        (f"{PAIR} --runs many", "--runs"),
        (f"{PAIR} --epsiodes 3", "--episodes"),
        (f"{PAIR} --episodes 3 --steps 5", "not both"),
        (f"{PAIR} --link direct", "or --spawn"),
        (f"{PAIR} --link drect", "Did you mean direct?"),
        (f"run --agent {get_case_spec('FirstAction')} --env acrobot --save-agents", "cannot save"),
        ("agent sarsa -A lamda=1", "Did you mean lambda?"),
        ("resume nowhere", "not a results directory"),
        ("list sarssa", "Did you mean sarsa?"),
    ],
)
def test_invalid_command_prints_one_error_and_writes_nothing(command, tmp_path, line, cause):
    assert cause in get_error_line(command(line))
    assert not list(tmp_path.iterdir())


def test_server_reports_same_option_error(command, shared):
    agent, env = shared("agent", "sarsa"), shared("env", "acrobot")
    assert "Did you mean lambda?" in get_error_line(
        command(f"run --agent {agent} --env {env} -A lamda=1")
    )
    assert "swapped" in get_error_line(command(f"run --agent {env} --env {agent}"))


def test_unreachable_address_is_named(command):
    address = f"127.0.0.1:{find_free_port()}"
    error = get_error_line(command(f"run --agent sarsa --env {address} --wait 0.1"))
    assert f"the environment at {address} does not respond" in error


def test_list_shows_type_default_and_description(command):
    assert "lambda (number; default auto)\n      The trace decay." in command("list td").stdout
    overview = command("list").stdout
    assert all(name in overview for name in ("sarsa", "ibp-v", "fourier", "pvf", "room"))


def test_run_never_overwrites_results(command, tmp_path):
    line = f"{PAIR} --runs 1 --episodes 1 --no-picture"
    assert command(f"{line} --out first").returncode == 0
    before = (tmp_path / "first/episodes.csv").read_bytes()
    assert "already holds results" in get_error_line(command(f"{line} --seed 1 --out first"))
    assert (tmp_path / "first/episodes.csv").read_bytes() == before
    assert "not an empty directory" in get_error_line(command(f"{line} --out ."))
    for _ in range(2):
        command(line)
    assert len(list((tmp_path / "results").iterdir())) == 2


@pytest.mark.cold_start
def test_three_shells_work_beside_shadowing_files(shared, tmp_path):
    for name in ("experiment", "glue", "agent_server", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    specs = "--agent", shared("agent", "sarsa"), "--env", shared("env", "acrobot")
    result = run_cli(
        "run", *specs, "--runs", 20, "--episodes", 4, "--max-steps", 200, "--out", "out"
    )
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("sarsa on acrobot", "steps/s", "direct", "out"))
    assert json.loads((tmp_path / "out/experiment.json").read_text())["status"] == "finished"
    assert (tmp_path / "out/learning-curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_terminal_shows_progress_bar():
    screen, terminal = pty.openpty()
    command = [*RLWIRE, *PAIR.split(), "--runs", "2", "--episodes", "2", "--no-picture"]
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=variables, check=True)
    assert b"2 of 2 runs ended" in os.read(screen, 65_536)


def test_every_setting_is_flag_and_keyword(command):
    @with_keywords(*FIELDS)
    def call(**settings):
        """A call."""

    assert list(inspect.signature(call).parameters) == list(FIELDS)
    assert "episodes: Episodes in each run. [default: 100]" in call.__doc__
    output = command("run --help").stdout
    assert all(f"--{name.replace('_', '-')} " in output for name in ("max_steps", "tls_ca"))


def test_negative_flag_overrides_study(command, tmp_path):
    (tmp_path / "s.toml").write_text("record = true\n[agents.random]\n[environments.room]")
    for name, flag in (("kept", ""), ("dropped", "--no-record")):
        assert not command(f"run s.toml --runs 1 --steps 2 --no-picture --out {name} {flag}").stderr
    assert [path.parent.name for path in tmp_path.glob("*/transitions")] == ["kept"]


@pytest.mark.parametrize(
    ("agent", "texts"),
    [("mine.py:Agent", ["1.10", ".5", "x"]), ("127.0.0.1:1", ["1.10", "0.5", "x"])],
)
def test_options_keep_typed_text_except_for_servers(tmp_path, agent, texts):
    options = parse_option_flags(["a=1.10", "b=.5", "c=x"])
    assert list(make_component("agent", agent, options, tmp_path).user_options.values()) == texts


@pytest.mark.slow
def test_unencodable_label_is_escaped(tmp_path):
    study = "runs = 1\nsteps = 2\n[agents.random]\nlabel = 'λ'\n[environments.room]"
    (tmp_path / "s.toml").write_text(study, encoding="utf-8")
    result = run_cli("run", "s.toml", "--no-picture", env={"PYTHONIOENCODING": "cp1252"})
    assert "\\u03bb" in result.stdout


def test_summary_shows_chosen_defaults(command):
    output = command(f"{PAIR} -A basis=fourier -A order=2 --runs 1 --steps 5 --no-picture").stdout
    chosen = output.partition("chosen:")[2].split()
    assert "series=cosine" in chosen and "order=2" not in chosen


def test_summary_shows_defaults_without_any_option(command):
    output = command(f"{PAIR} --runs 1 --steps 5 --no-picture").stdout
    assert {"basis=fourier", "epsilon=adaptive"} <= {*output.partition("chosen:")[2].split()}


def test_help_imports_no_numerical_library():
    imports = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "typer" in imports
    assert not {"numpy", "numba", "grpc", "pydantic"} & set(imports)


def test_list_aligns_descriptions(command):
    rows = [re.match(r"  \S+ +(?=\S)", line) for line in command("list").stdout.splitlines()]
    assert len({row.end() for row in rows if row}) == 1


def test_mistyped_flag_suggests_no_hidden_flag(command):
    error = get_error_line(command("env room --owne"))
    assert "--owne" in error
    assert "--owned" not in error
