import pytest

from rlwire.analysis.plots.layout import FigureGrid
from support.simulated import SimulatedResults


@pytest.fixture
def skip_rendering(monkeypatch):
    """Build figures but write empty image files, because rendering is most of a report's time."""
    monkeypatch.setattr(FigureGrid, "render_png", lambda self, dpi: b"")
    monkeypatch.setattr(FigureGrid, "render_pdf", lambda self, dpi: b"")


@pytest.fixture
def simulated(tmp_path):
    """A builder of one results directory."""
    return SimulatedResults(tmp_path / "out")
