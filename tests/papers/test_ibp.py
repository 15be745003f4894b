"""`rlwire reproduce ibp`."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

from rlwire.cli import app
from rlwire.experiment import load
from rlwire.papers import ibp, ibp_runs
from rlwire.papers.ibp_claims import evaluate_two_state_claims
from support import ROOT


class Reproduction(NamedTuple):
    directory: Path
    stdout: str


def test_two_state_claims_match_exact_values():
    v_bebf, bebf, proposition = evaluate_two_state_claims()
    assert v_bebf.holds
    assert (bebf.measurement, bebf.holds) == ("γ = 0.8: ρ is at most 0.6400", True)  # γ² = 0.64.
    assert not proposition.holds


@pytest.mark.slow
class TestQuickReproduction:
    @pytest.fixture(scope="class")
    @staticmethod
    def reproduction(tmp_path_factory):
        directory = tmp_path_factory.mktemp("ibp") / "paper"
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as stdout:
            patch.setattr(ibp, "QUICK_RUN_COUNT", 2)
            patch.setattr(
                ibp_runs, "FEATURE_COUNTS", (200,)
            )  # M = 1,000 runs the same code, but slowly.
            app(["reproduce", "ibp", "--quick", "--out", str(directory)], standalone_mode=False)
        return Reproduction(directory, stdout.getvalue())

    @pytest.fixture
    def verdicts(self, reproduction, parse_markdown_rows):
        rows = parse_markdown_rows((reproduction.directory / "claims.md").read_text("utf-8"))
        return {statement: verdict for statement, _, verdict in rows}

    @pytest.mark.parametrize("name", ["1-two-states", "2-batch", "3-online"])
    def test_figure_is_drawn(self, reproduction, count_colours, name):
        assert count_colours(reproduction.directory / f"ibp-{name}.png") > 100

    def test_claims_table_is_printed(self, reproduction):
        assert (reproduction.directory / "claims.md").read_text("utf-8") in reproduction.stdout

    def test_clear_claims_have_expected_verdicts(self, verdicts):
        assert verdicts["Batch: IBP-V and IBP-B outperform random projection"] == "yes"
        assert verdicts["Online: a step size of 0.05 is stable on the binary features"] == "no"

    def test_documented_claims_match_output(self, verdicts, parse_markdown_rows):
        text = (ROOT / "docs/measured/ibp.md").read_text("utf-8")
        rows = parse_markdown_rows(text.partition("η over 100 runs")[0])
        assert [statement for statement, _, _ in rows] == list(verdicts)

    def test_eta_table_matches_results(self, reproduction, parse_markdown_rows):
        text = (reproduction.directory / "eta.md").read_text("utf-8")
        header, _, first_row, *_ = parse_markdown_rows(text.partition("Online")[2])
        reported_mean, *_ = first_row[header.index("IBP-V")].split()
        results = load(reproduction.directory / "online-200")
        config = results.configs[0]
        assert (config.agent.label, config.swept) == ("IBP-V", {"environment.discount": 0.9})
        rows = results.metrics[results.metrics["config"] == 0]
        etas = rows["value"][(rows["name"] == "eta") & (rows["step"] == 25_000)]
        assert len(etas) == 2
        assert float(reported_mean) == pytest.approx(etas.mean(), abs=0.005)
