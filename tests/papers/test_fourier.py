"""`rlwire reproduce fourier`."""

import numpy as np
import pytest

from rlwire.cli.reproduce import reproduce
from rlwire.experiment import load
from rlwire.papers.fourier_claims import is_first_always_lower
from rlwire.papers.fourier_runs import MeanWithError, estimate_clustered_mean
from support import ROOT

LOWER = (MeanWithError(0, 3), MeanWithError(11, 4))
WITHIN_ERROR = (MeanWithError(0, 3), MeanWithError(9, 4))


@pytest.mark.parametrize("duplicate_count", [1, 30])
def test_duplicate_runs_do_not_reduce_standard_error(duplicate_count):
    lengths = np.repeat([[1.0], [2.0], [6.0]], duplicate_count, axis=0)
    assert estimate_clustered_mean(lengths[:, 0], lengths) == pytest.approx((3, (7 / 3) ** 0.5))


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([LOWER], True),
        ([LOWER, WITHIN_ERROR], None),
        ([WITHIN_ERROR[::-1]], None),
        ([WITHIN_ERROR, LOWER[::-1]], False),
    ],
)
def test_verdict_requires_two_standard_errors(pairs, expected):
    assert is_first_always_lower(pairs) is expected


@pytest.mark.slow
class TestQuickReproduction:
    @pytest.fixture(scope="class")
    @staticmethod
    def output_directory(tmp_path_factory):
        directory = tmp_path_factory.mktemp("fourier") / "paper"
        reproduce("fourier", directory, quick=True)
        return directory

    @pytest.fixture
    def claims(self, output_directory, parse_markdown_rows):
        rows = parse_markdown_rows((output_directory / "claims.md").read_text("utf-8"))
        return {statement: (measurement, verdict) for statement, measurement, verdict in rows}

    @pytest.mark.parametrize("number", range(2, 7))
    def test_figure_is_drawn(self, output_directory, count_colours, number):
        assert count_colours(output_directory / f"figure-{number}.png") > 100

    def test_polynomial_claim_holds(self, claims):
        _, verdict = claims["Mountain car: polynomials do not learn"]
        assert verdict == "yes"

    def test_mountain_car_claim_matches_results(self, claims, output_directory):
        measurement, verdict = claims["Mountain car: at order 3, Fourier outperforms RBFs and PVFs"]
        assert verdict == "no"  # At the paper's step size, PVFs are much better.
        results = load(output_directory / "mountain-car")
        assert results.configs[0].agent.options["alpha"] == 0.001
        mean_length = results.episodes["steps"][results.episodes["config"] == 0].mean()
        assert measurement.startswith(f"order 3: {mean_length:.0f} ± ")
        assert mean_length == pytest.approx(535, rel=0.1)  # From an independent implementation.

    def test_documented_claims_match_output(self, claims, parse_markdown_rows):
        rows = parse_markdown_rows((ROOT / "docs/measured/fourier.md").read_text("utf-8"))
        assert [statement for statement, _, _ in rows] == list(claims)
