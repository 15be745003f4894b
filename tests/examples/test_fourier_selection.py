"""The example that selects Fourier features by their weights."""

import runpy

import numpy as np
import pytest
from PIL import Image

from rlwire.experiment import load
from support import ROOT


@pytest.mark.slow
def test_agent_learns_again_on_the_largest_quarter():
    runpy.run_path(str(ROOT / "examples/python/fourier_selection.py"), run_name="__main__")
    whole = load("fourier-selection/all").load_agent()
    results = load("fourier-selection/quarter")
    quarter = results.load_agent()
    assert (whole.weights.shape, quarter.weights.shape) == ((3, 256), (3, 64))

    kept_rows = quarter.basis.coefficients.tolist()
    is_kept = np.array([row in kept_rows for row in whole.basis.coefficients.tolist()])
    magnitudes = np.abs(whole.weights).max(axis=0)
    assert magnitudes[is_kept].min() >= magnitudes[~is_kept].max()
    late_steps = results.episodes["steps"][results.episodes["episode"] >= 40]
    assert late_steps.mean() < 150  # A random policy takes over 1,000.
    with Image.open("fourier-selection/weights.png") as figure:
        assert figure.size == (1_200, 400)
