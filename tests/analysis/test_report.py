"""`rlwire report`: the files that it writes, the files that it preserves, and its errors."""

import shlex
import subprocess

import pytest
from PIL import Image

import rlwire.experiment
from rlwire.analysis.report import task_section
from rlwire.analysis.report.reproduction_command import format_reproduction_command
from rlwire.experiment import report
from rlwire.glue.errors import OptionError
from support import assert_same_rows, get_error_line, run_cli
from support.report_files import (
    ParsedPage,
    read_csv_rows,
    read_report_csv,
    read_report_text,
    update_last_component,
)
from support.simulated import SimulatedResults
from support.storage import read_files

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

SPECIAL_LABELS = [
    "<script>alert(1)</script>",
    "=1+1",
    '_a" onerror="b',
    "$x^$",
    "@SUM(1),\n-2",
    "学\x1b[2J",
]
STUDY = """
runs = 4
episodes = 9
[agents.sarsa]
grid = {alpha = [0.001, 0.03], order = [2, 3]}
[agents.random]
[environments.mountain-car]
max_steps = 300
"""


@pytest.fixture
def two_agents(simulated):
    return simulated.add("a", [[1.0, 9.0]] * 2).add("b", [[8.0, 4.0]] * 2).save()


@pytest.mark.slow
@pytest.mark.cold_start
def test_cli_reports_study_with_reproducing_command(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    settings = {"workers": 1, "picture": False, "seed": 7, "episodes": 5}
    results = rlwire.experiment.run_study("study.toml", out="my out", **settings)
    files_before = read_files(results.folder, "*")
    process = run_cli("report", "my out")
    assert process.returncode == 0, process.stderr
    assert "Held-out score, on 2 odd runs" in process.stdout
    assert "Between agents" in process.stdout
    assert read_files(results.folder, "*") == files_before

    directory = results.folder / "report"
    files = read_files(directory)
    for name in ("return", "td-error", "sweep-sarsa", "sensitivity-agent-order", "values-sarsa"):
        assert files[f"1-{name}.png"].startswith(b"\x89PNG")
        assert files[f"1-{name}.pdf"].startswith(b"%PDF")
    with Image.open(directory / "1-episode-sarsa.gif") as gif:
        assert gif.n_frames > 20
    for row in read_csv_rows(directory / "ranking.csv"):
        episodes = results.episodes[results.episodes["config"] == int(row["config"])]
        assert float(row["mean"]) == pytest.approx(episodes["return"].mean())

    page = ParsedPage(directory / "report.html")
    urls = [value for name, value in page.attributes if name in ("src", "href")]
    assert len(urls) == 8
    assert all(url.startswith("data:image/") for url in urls)
    (tmp_path / "study.toml").unlink()
    (command,) = [text for text in page.texts if text.startswith("rlwire run")]
    assert run_cli(*shlex.split(command)[1:], "--no-picture", "--out=again").returncode == 0
    assert_same_rows(results, rlwire.experiment.load("again"))


@pytest.fixture(scope="module")
def special_label_report(tmp_path_factory):
    """A rendered report in which every user-specified name has special characters."""
    base_directory = tmp_path_factory.mktemp("labels")
    simulated = SimulatedResults(base_directory / "=<b>")
    for label in SPECIAL_LABELS:
        for value in (label, "plain"):
            simulated.add(label, [[1.0], [2.0]], {"<i>$": value}, env="+<u>$_$")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(base_directory)
        return report(simulated.save().folder.name, out=base_directory / "report")


@pytest.mark.slow
class TestLabelEscaping:
    def test_html_escapes_labels(self, special_label_report):
        page = ParsedPage(special_label_report.page)
        assert not page.tags & {"script", "b", "i", "u"}
        assert "onerror" not in dict(page.attributes)
        assert all(f"{label} <i>$=plain" in page.texts for label in SPECIAL_LABELS)

    def test_terminal_text_escapes_control_characters(self, special_label_report):
        assert "\x1b" not in special_label_report.text
        assert "=1+1 <i>$=plain" in special_label_report.text

    def test_csv_files_escape_formulas(self, special_label_report):
        rows = read_report_csv(special_label_report)
        assert len(rows) == 12
        assert "'=1+1 <i>$=plain" in [row["label"] for row in rows]
        cells = [row[column] for row in rows for column in ("environment", "label", "folder")]
        for path in special_label_report.page.parent.glob("1-*.csv"):
            cells += [row[column] for row in read_csv_rows(path) for column in ("task", "label")]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]

    def test_latex_escapes_labels(self, special_label_report):
        latex = read_report_text(special_label_report, "1-ranking.tex")
        assert r"{\$x{\textasciicircum}\$ " in latex
        assert r"{\_a" in latex
        assert "\x1b" not in latex

    def test_markdown_escapes_labels(self, special_label_report):
        markdown = read_report_text(special_label_report, "1-ranking.md")
        assert r"\<script\>alert(1)" in markdown
        assert len(markdown.splitlines()) == 2 + 12 + 2  # The header, the rows and the caption.


def test_reproduction_command_quotes_shell_syntax(simulated):
    value = "$(touch x); 'a' \"b\" `c`\n*"
    update_last_component(simulated.add("a", [[1.0]]), "agent", given={"note": value})
    command = format_reproduction_command(simulated.save())
    script = 'rlwire() { printf "%s\\0" "$@"; }; ' + command
    arguments = subprocess.check_output(["sh", "-c", script], text=True).split("\0")
    assert arguments[arguments.index("-A") + 1] == f"note={value}"


def test_reproduction_command_repeats_overrides_of_study(tmp_path):
    (tmp_path / "study.toml").write_text("record = true\nevaluate = 1\n" + STUDY)
    settings = {"record": False, "evaluate": 0, "runs": 1, "episodes": 1, "workers": 1}
    results = rlwire.experiment.run_study("study.toml", out="out", picture=False, **settings)
    assert "--evaluate 0 --no-record" in format_reproduction_command(results)


@pytest.mark.usefixtures("skip_rendering")
def test_rankings_separate_tasks_budgets_and_options(tmp_path):
    first = SimulatedResults(tmp_path / "x").add("a", [[1.0]]).add("a", [[5.0]], env="other")
    second = SimulatedResults(tmp_path / "y").add("a", [[2.0]]).add("longer", [[9.0, 9.0]])
    update_last_component(second.add("easier", [[9.0]]), "environment", options={"start": "goal"})
    written = report(first.save().folder, second.save(), tmp_path / "x", replay=False)
    rankings = [
        [score.cohort.label for score in findings.group.ranking] for findings in written.findings
    ]
    assert rankings == [["y: a", "x: a"], ["x: a"], ["longer"], ["easier"]]
    assert written.page.absolute() == tmp_path / "report/report.html"


@pytest.mark.usefixtures("skip_rendering")
def test_pretrained_agents_are_ranked_separately(tmp_path):
    fresh = SimulatedResults(tmp_path / "fresh").add("a", [[1.0]] * 9).save()
    loaded = SimulatedResults(tmp_path / "loaded", load="trained").add("a", [[9.0]] * 9).save()
    written = report(fresh, loaded, replay=False)
    assert [len(findings.group.cohorts) for findings in written.findings] == [1, 1]
    assert "1 episode, pre-trained" in written.text
    assert "Training continued from the agents in trained" in written.text
    assert "Winner" not in written.text
    assert written.across_tasks is None


@pytest.mark.usefixtures("skip_rendering")
def test_results_without_ended_runs_are_reported_as_partial(simulated):
    runs = [[(-9.0, 30), (-5.0, 20), "partial"], [(-8.0, 10), "partial"]]
    for name in "ab":
        simulated.add(name, runs, steps=100, metrics=[("loss", 10, [1.0, 2.0])])
    written = report(simulated.save().folder)
    assert "100 steps, partial" in written.text
    assert "30%" in written.text
    assert "winner" not in written.text.lower()
    rows = [(row["rank"], float(row["mean"])) for row in read_report_csv(written)]
    assert rows == [("", pytest.approx((-7.4 - 8) / 2))] * 2
    assert {"1-return.png", "1-loss.png"} <= read_files(written.page.parent).keys()


@pytest.mark.usefixtures("skip_rendering")
def test_notebook_html_is_fragment_with_scoped_styles(two_agents):
    written = report(two_agents, replay=False)
    html = written._repr_html_()
    assert html in written.page.read_text("utf-8")
    assert "<img" in html
    assert "<html" not in html
    rules = html.partition("<style>")[2].partition("</style>")[0].strip().splitlines()
    assert all(rule.startswith(".rlwire") for rule in rules)
    assert len(repr(written)) < 300


@pytest.mark.usefixtures("skip_rendering")
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, ("b", 6)), ({"by": "discounted_return", "late": True}, ("a", 4.5))],
    ids=["default", "late discounted return"],
)
def test_options_select_ranking_score(two_agents, options, expected):
    top_row, _ = read_report_csv(report(two_agents, replay=False, **options))
    assert (top_row["label"], float(top_row["mean"])) == expected


def test_repeated_report_is_identical_and_keeps_user_files(two_agents):
    directory = report(two_agents.folder, replay=False).page.parent
    first_files = read_files(directory)
    (directory / "mine.txt").write_text("kept")
    report(two_agents.folder, replay=False, by="discounted_return", late=True)
    report(two_agents.folder, replay=False)
    assert read_files(directory) == first_files | {"mine.txt": b"kept"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "out"}, "contains results"),
        ({"out": "paper"}, "already exists, expected a new directory"),
        ({"out": "out/episodes.csv"}, "already exists, expected a new directory"),
        ({"by": "retrun"}, "Did you mean return"),
        ({"by": "eta"}, "no configuration has 'eta'"),
        ({"by": "step_weighted_return"}, "no configuration has 'step_weighted_return'"),
        ({"axis": "time"}, "axis=time"),
        ({"labels": {"c": "C"}}, "or measure is named 'c'"),
        ({"labels": {"a": "b"}}, "would both be labelled b"),
        ({"normalise": {"tsak": (0, 1)}}, "Did you mean task"),
        ({"normalise": {"task": (1, 0)}}, "the worse score first"),
        ({"style": "no-such-style"}, "style 'no-such-style' cannot be used"),
        ({"style": {"font.size": 0}}, "font.size is 0.0, expected 1 to 100"),
        ({"style": {"figure.figsize": (3, 1e6)}}, "figure.figsize is"),
    ],
    ids=str,
)
def test_invalid_option_raises_and_writes_nothing(two_agents, tmp_path, options, message):
    files_before = read_files(two_agents.folder)
    (tmp_path / "paper").mkdir()
    (tmp_path / "paper/report.html").write_text("mine")
    with pytest.raises(OptionError, match=message):
        report(two_agents.folder, **options)
    assert read_files(two_agents.folder) == files_before
    assert read_files(tmp_path / "paper") == {"report.html": b"mine"}
    assert not (two_agents.folder / "report").exists()


def test_list_of_results_raises_option_error(two_agents):
    with pytest.raises(OptionError, match="as a separate argument"):
        report([two_agents, two_agents])


def test_results_without_rows_raise_option_error(tmp_path):
    with pytest.raises(OptionError, match="no run has any results"):
        report(SimulatedResults(tmp_path / "empty", runs=1).add("a", []).save())


@pytest.mark.slow
def test_cli_rejects_directory_without_results(tmp_path):
    (tmp_path / "paper").mkdir()
    assert "paper is not a results " in get_error_line(run_cli("report", "paper"))


@pytest.mark.usefixtures("skip_rendering")
@pytest.mark.parametrize("file_name", ["1-ranking.tex", "1-ranking.md"])
def test_exported_table_includes_caveats(simulated, monkeypatch, file_name):
    monkeypatch.setattr(task_section, "_MAX_ROWS", 2)
    for x in range(3):
        simulated.add("a", [[float(x)], [1.0] if x else ["failed"]], {"x": x}, env="# 1")
    text = read_report_text(report(simulated.save(), replay=False), file_name)
    assert "And 1 more." in text
    assert "selection bias" in text
    assert "1 of 2 runs failed" in text
    assert "\n#" not in text


@pytest.mark.usefixtures("skip_rendering")
def test_caption_mentions_runs_missing_from_curve(simulated):
    metrics = [("loss", 1, [1.0, 2.0]), ("loss", 2, [1.0, float("inf")])]
    written = report(simulated.add("a", [[1.0, 1.0]] * 2, metrics=metrics).save(), replay=False)
    captions = [text for text in ParsedPage(written.page).texts if "mean of the rest." in text]
    assert [caption.partition(".")[0] for caption in captions] == ["The loss"]
