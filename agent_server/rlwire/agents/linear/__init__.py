"""The base class and the shared kernels of learners whose values are linear in features."""

from rlwire.agents.linear.agent import LinearAgent, LinearOptions

__all__ = ["LinearAgent", "LinearOptions"]
