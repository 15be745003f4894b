import pytest
import torch


@pytest.fixture(autouse=True)
def _limit_torch_threads(monkeypatch):
    """OpenMP's threads synchronize by spinning, which is very slow on a loaded machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
