"""What the user asked for. Nothing that is observed while running is stored here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlwire.experiment.config.components import Component
from rlwire.experiment.config.validation import BudgetSettings, Settings


@dataclass(frozen=True)
class ConfigInput:
    """One agent on one environment, each with one choice of options.

    Attributes:
        index: Its position in the experiment, which is the `config` column of the tables.
        label: Its name in summaries and reports.
        agent: The agent.
        environment: The environment.
        budget: The budget of each of its runs.
        swept: The values of the swept options, with keys such as "agent.alpha".
        load: The agent's own value of that setting in a study, which overrides the experiment's.
        dataset: The same, for the setting `dataset`.
    """

    index: int
    label: str
    agent: Component
    environment: Component
    budget: BudgetSettings
    swept: Mapping[str, Any] = field(default_factory=dict)
    load: str | None = None
    dataset: str | None = None

    @property
    def components(self) -> tuple[Component, Component]:
        """The agent, then the environment."""
        return self.agent, self.environment

    def replace_component(self, component: Component) -> ConfigInput:
        """Return a copy that has `component` in its role."""
        if component.role == "agent":
            return replace(self, agent=component)
        return replace(self, environment=component)


@dataclass(frozen=True)
class HeldOutEnvironment:
    """An environment on which trained agents are only evaluated. See `ConfigInput`."""

    label: str
    component: Component
    budget: BudgetSettings
    swept: Mapping[str, Any]


@dataclass(frozen=True)
class Experiment:
    """The inputs of a whole experiment.

    Attributes:
        settings: The settings that all configurations share.
        configs: The configurations, in the order of their indices.
        study_path: The study file's absolute path, only a name for a dict, or None for no study.
        study_text: The study as TOML, for the copy in the results. Empty if none is to be written.
        held_out: The environments on which the trained agents are evaluated afterwards.
        parent_digest: If this is such an evaluation, a digest of its agents and environments.
    """

    settings: Settings
    configs: tuple[ConfigInput, ...]
    study_path: str | None = None
    study_text: str = ""
    held_out: tuple[HeldOutEnvironment, ...] = ()
    parent_digest: str | None = None
