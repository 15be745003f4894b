"""The built-in learners and bases, and the adapters for user-defined agents."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlwire.agents.bases.standalone import make_basis

__all__ = ["make_basis"]


def __getattr__(name: str) -> Any:
    if name != "make_basis":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rlwire.agents.bases import standalone  # On first use, since it imports Numba.

    return standalone.make_basis
