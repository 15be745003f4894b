"""The options of `ibp-v`."""

from typing import Literal

from pydantic import Field

from rlwire.agents.defaults import IBP_COVERAGE
from rlwire.agents.linear.policies import AdaptiveProbability
from rlwire.agents.td.learners import RuleOptions

Method = Literal["v-bebf", "bebf", "random"]
RuleName = Literal["td", "tdc", "ilstd"]

MAX_COLUMNS = 2_048


class IbpOptions(RuleOptions):
    """The options of `ibp-v`, described in the paper's notation."""

    mode: Literal["online", "batch"] = Field(
        "online",
        description="Algorithm 2; or Algorithm 1, which fits the latest samples whenever values "
        "are requested, and needs a task with one action.",
    )
    method: Method = Field(
        "v-bebf",
        description="How refined features are built: IBP-V; IBP-B, whose secondary learner has "
        "γ = 0; or fixed Gaussian projections.",
    )
    columns: int | None = Field(
        None,
        ge=1,
        le=MAX_COLUMNS,
        description="N: the maximum number of refined features. By default 10 online, and √(cM) "
        "in batch.",
    )
    subset: int | None = Field(
        None,
        ge=1,
        description="B: the number of raw features in each refined one, sampled independently for "
        "each. By default all M online, and √(cM) in batch.",
    )
    coverage: float = Field(
        IBP_COVERAGE, gt=0, le=1e6, description="c: in batch, N and B default to √(cM)."
    )
    samples: int = Field(
        5_000, ge=1, le=10_000_000, description="Batch: the number of latest transitions to fit."
    )
    variant: Literal["stable", "paper"] = Field(
        "stable", description="Online: a form that does not diverge, or Algorithm 2 as printed."
    )
    period: int | None = Field(
        None,
        ge=1,
        le=2**53,
        description="C: online, the steps between new refined features. By default 1,000 in "
        "prediction, 500 in control, and 5,000 with variant=paper or an iLSTD learner.",
    )
    corrected: bool | None = Field(
        None,
        description="Online: whether the value is Ψ(Wθ + w), which includes the feature being "
        "learned, instead of ΨWθ. By default true, except with variant=paper.",
    )
    learner: RuleName = Field("td", description="Online: the secondary learner's rule.")
    primary_learner: RuleName | None = Field(
        None, description="Online: the primary learner's rule. By default the same as learner."
    )
    primary_alpha: float | None = Field(None, gt=0, description="The primary learner's step size.")
    gamma: AdaptiveProbability | None = Field(
        None,
        description="The discount. By default the task's, or 0.99 if that is 1 and the task is "
        "continuing. In control it is chosen as for sarsa.",
    )
    epsilon: AdaptiveProbability | None = Field(
        None,
        description="The probability of a random action. In control the default is adaptive, as "
        "for sarsa, and is 0.1 once a reward is positive.",
    )
