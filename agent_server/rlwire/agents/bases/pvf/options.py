"""The options of the `pvf` basis."""

from typing import Annotated, Literal

from pydantic import Field

from rlwire.glue import limits
from rlwire.glue.options import Options

MAX_NODES = 5_000


class PvfOptions(Options):
    """The options of the graph, and of the random walks that sample it."""

    features: int | None = Field(
        None,
        ge=1,
        le=MAX_NODES,
        description="The number of eigenvectors. By default 64, or 256 on three or more continuous "
        "axes.",
    )
    order: int | None = Field(
        None,
        ge=0,
        le=MAX_NODES,
        description="Sets features to the size of a Fourier basis of this order: (order + 1)^axes.",
    )
    laplacian: Literal["normalised", "combinatorial"] = Field(
        "normalised", description="D^(−1/2) (D − W) D^(−1/2), or D − W."
    )
    graph: Literal["model", "samples"] | None = Field(
        None, description="The source of the graph. By default the model, if the task provides one."
    )
    nodes: int | None = Field(
        None,
        ge=2,
        le=MAX_NODES,
        description="The maximum number of nodes in the graph, up to 5,000. By default 2,000 for a "
        "model or discrete states; else 500, or 1,400 on three or more axes. In a larger finite "
        "task, each state is assigned to its nearest landmark.",
    )
    neighbours: int | None = Field(
        None,
        ge=1,
        le=1_000,
        description="The number of nodes linked to each node, and to a new state. By default 30.",
    )
    metric: Literal["deviation"] | tuple[Annotated[float, Field(ge=0, le=1e100)], ...] = Field(
        "deviation",
        description="A factor for each axis in distances, or 1 / its standard deviation.",
    )
    walks: int | None = Field(
        None,
        ge=1,
        le=limits.MAX_WALK_STEPS,
        description="The number of random walks. By default enough for 50,000 steps, or fewer on "
        "more than 40 axes.",
    )
    walk_steps: int | None = Field(
        None,
        ge=1,
        le=limits.MAX_WALK_STEPS,
        description="The maximum length of a walk. By default 20 with exploring starts, else 500.",
    )
    exploring_starts: bool | None = Field(
        None, description="Whether walks start anywhere. By default true if the task supports it."
    )
    hold: float | None = Field(
        None,
        ge=1,
        le=1e6,
        description="The mean number of steps for which a walk repeats an action. By default 1 "
        "with exploring starts, else 5.",
    )
    walk_filter: Literal["all", "terminated"] = Field(
        "all", description="Which walks are used: all, or those that reach a terminal state."
    )
