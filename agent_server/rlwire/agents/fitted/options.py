"""The options of `fitted-q`."""

from typing import Annotated, Literal

from pydantic import Field

from rlwire.agents.defaults import MIN_REPLAY_ROWS
from rlwire.agents.linear import LinearOptions
from rlwire.agents.linear.actions import MAX_ACTIONS


class FittedOptions(LinearOptions):
    """The options of `fitted-q`. All of them are optional."""

    action_bins: int | None = Field(
        3,
        ge=2,
        le=MAX_ACTIONS,
        description="The number of grid points on each continuous action axis.",
    )
    gamma: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The discount. By default the task's if that is below 1, and else 0.99.",
    )
    exploration: Literal["directed", "random"] = Field(
        "directed",
        description="Whether half of the training steps may follow a policy that seeks what has "
        "rarely been tried, or exploration relies on epsilon alone.",
    )
    epsilon: float = Field(
        0.35, ge=0, le=1, description="The probability of a random action, outside greedy trials."
    )
    trace_decay: float | None = Field(
        None,
        ge=0,
        le=1,
        alias="lambda",
        description="The λ of the λ-returns that are fitted. By default 0.75, and 0 for a table.",
    )
    margin: float | None = Field(
        None,
        ge=0,
        description="By how many mean errors a better action must exceed the one taken, before the "
        "gain counts in a state's value. By default 2, and 0 for a table.",
    )
    error_clip: Annotated[float, Field(ge=0)] | Literal["adaptive"] | None = Field(
        None,
        description="Errors are clipped at this multiple of their mean magnitude, and 0 disables "
        "clipping. By default 0 for a table, and else adaptive, which is 2.25 while the rewards "
        "are constant or predictable, and else 0.",
    )
    ridge: float | None = Field(
        None,
        ge=1e-6,
        description="The weight of the penalty on an action's advantages, in samples. "
        "By default 1.2 (axes / 4)⁶, from 0.02 (for tiles, 1) up to 6, and 0.001 for a table.",
    )
    period: int | None = Field(
        None,
        ge=1,
        le=10**9,
        description="The minimum number of steps between fits. Twice as many precede the first. "
        "By default 300, and 50 for a table.",
    )
    sweeps: int = Field(
        10,
        ge=1,
        le=10_000,
        description="The number of iterations over the memory in a fit. Up to three times as many "
        "are used while it holds under 20,000 timesteps.",
    )
    memory: int | None = Field(
        None,
        ge=MIN_REPLAY_ROWS,
        description="The maximum number of stored timesteps. By default 40,000, or as many as fit "
        "in 160 MiB.",
    )
    eviction: Literal["uniform", "newer"] = Field(
        "uniform",
        description="Which timesteps a full memory discards: a quarter of those of every age, or "
        "mostly newer ones, which keeps the failures of early policies for the whole run.",
    )
    keep: Literal["best", "latest"] | None = Field(
        None,
        description="Which policy is evaluated and saved: the average of the best fits in greedy "
        "trials, or the latest, with no trials. By default best, and latest for a table or a "
        "continuing task.",
    )
