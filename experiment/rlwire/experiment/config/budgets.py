"""The length of a configuration's runs, with the defaults of its task applied."""

from typing import Literal, NamedTuple

from rlwire.experiment.config.records import Config
from rlwire.experiment.config.validation import BudgetSettings
from rlwire.glue.loop.plan import DEFAULT_CONTINUING_STEPS, DEFAULT_EPISODES


class EffectiveBudget(NamedTuple):
    """A number of episodes or of steps."""

    unit: Literal["episode", "step"]
    size: int

    def __str__(self) -> str:
        return f"{self.size:,} {self.unit}s"


def get_effective_budget(config: Config, budget: BudgetSettings | None = None) -> EffectiveBudget:
    """Return what `budget` amounts to on the task of `config`. The default is its own budget."""
    budget = budget or config.budget
    if budget.steps or (not budget.episodes and config.task and config.task.continuing):
        return EffectiveBudget("step", budget.steps or DEFAULT_CONTINUING_STEPS)
    return EffectiveBudget("episode", budget.episodes or DEFAULT_EPISODES)
