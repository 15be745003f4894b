"""Configurations as experiment.json stores them: the inputs, joined with observed metadata."""

from typing import Any, Literal

from rlwire.experiment.config.components import REGISTRIES, Component
from rlwire.experiment.config.inputs import ConfigInput, HeldOutEnvironment
from rlwire.experiment.config.specs import AddressSpec, BuiltinSpec, parse_spec
from rlwire.experiment.config.validation import BudgetSettings, Record
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Role
from rlwire.glue.options import format_options
from rlwire.glue.task import Task

LinkKind = Literal["in-process", "direct", "relay", "hosted"]


class ComponentMetadata(Record):
    """What an agent or an environment was observed to be. A value of None is not yet known."""

    name: str | None = None
    version: str | None = None
    repeatable: bool = True
    options: dict[str, Any] | None = None  # The effective options, with defaults filled in.
    files: dict[str, str] = {}  # The digest of each file that its options or its command name.


class TaskRecord(Record):
    """The task that an environment was observed to pose."""

    observations: str
    actions: str
    discount: float
    continuing: bool
    observation_names: list[str] = []
    action_names: list[str] = []
    notes: dict[str, str] = {}  # Such as RL-Glue's task spec.
    players: dict[str, TaskRecord] | None = None  # As in `Task`.
    # The whole task, as the JSON form of `rlwire.v1.Task`, if agents or transitions are saved.
    message: dict[str, Any] | None = None

    def attach_task(self, task: Task) -> TaskRecord:
        """Return a copy from which `decode` rebuilds `task`, if its spaces can be encoded."""
        from google.protobuf import json_format

        from rlwire.glue.protocol.codec import encode_task

        try:
            message = json_format.MessageToDict(encode_task(task), preserving_proto_field_name=True)
        except OptionError:  # Only the in-process link takes such a space.
            return self
        return self.model_copy(update={"message": message})

    def decode(self) -> Task | None:
        """Return the task with its spaces, or None if only their signatures were stored."""
        if self.message is None:
            return None
        from google.protobuf import json_format

        from rlwire.glue.protocol.codec import decode_task
        from rlwire.v1 import task_pb2

        try:
            message = json_format.ParseDict(self.message, task_pb2.Task())
        except json_format.ParseError as error:
            raise OptionError(f"the task in experiment.json is damaged: {error!s:.200}") from None
        return decode_task(message, "experiment.json")


class LoadedAgents(Record):
    """The saved agents that a configuration starts from, in the directory that `load` names."""

    config: int
    runs: int
    digest: str  # Of the agents of those runs.


class _PairMetadata(Record):
    task: TaskRecord | None = None
    link: LinkKind | None = None
    transport: str | None = None  # What carried the steps, if they left the process.
    evaluation: str | None = None  # Which instance evaluates: "snapshot", "fresh" or "shared".
    isolated: bool = True  # False if runs of user code took turns in the caller's process.
    accepted_changes: list[str] = []  # The changes that `resume --accept-changes` let through.
    sources: list[str] = []  # The subdirectories of source/ that hold the code that was run.
    loaded: LoadedAgents | None = None
    dataset_digest: str | None = None
    sampling_steps: int = 0
    error: str | None = None


class ConfigMetadata(_PairMetadata):
    """All that was observed of one configuration."""

    agent: ComponentMetadata = ComponentMetadata()
    environment: ComponentMetadata = ComponentMetadata()

    @property
    def is_repeatable(self) -> bool:
        """Whether a seed is believed to determine a run's rows."""
        return self.agent.repeatable and self.environment.repeatable


class _ComponentInputFields(Record):
    spec: str
    label: str
    copies: list[str] = []  # The specs of further replicas.
    given: dict[str, str] = {}  # The user-specified options.
    pinned: dict[str, str] = {}  # The options that rlwire sets so that all runs are comparable.
    players: dict[str, str] = {}  # If it is a lineup, the label of each of its agents.


class ComponentRecord(ComponentMetadata, _ComponentInputFields):
    """An agent or an environment, as it was specified and as it was observed to be."""

    @classmethod
    def from_component(cls, component: Component, metadata: ComponentMetadata) -> ComponentRecord:
        """Join the input `component` with its observed `metadata`."""
        return cls(
            spec=component.spec.text,
            label=component.label,
            copies=[replica.text for replica in component.replicas],
            given=dict(component.user_options),
            pinned=dict(component.pinned_options),
            players=dict(component.member_labels),
            **dict(metadata),
        )

    def to_component(self, role: Role) -> Component:
        """Return the input half of this record."""
        replicas = tuple(map(parse_spec, self.copies))
        spec = parse_spec(self.spec)
        return Component(role, spec, self.label, self.given, replicas, self.pinned, self.players)

    def to_local_component(self, role: Role) -> Component:
        """Like `to_component`, but a built-in that was served is named, so it needs no server."""
        component = self.to_component(role)
        name = self.name or ""
        is_served_builtin = isinstance(component.spec, AddressSpec) and name in REGISTRIES[role]
        if not is_served_builtin or self.options is None:
            return component
        return Component(role, BuiltinSpec(name), self.label, format_options(self.options))

    def to_metadata(self) -> ComponentMetadata:
        """Return the observed half of this record."""
        values = {name: getattr(self, name) for name in ComponentMetadata.model_fields}
        return ComponentMetadata(**values)


class _ConfigInputFields(Record):
    config: int
    label: str
    swept: dict[str, Any] = {}  # With keys such as "agent.alpha".
    agent: ComponentRecord
    environment: ComponentRecord
    budget: BudgetSettings
    load: str | None = None  # These two are set only if the agent's table in a study has them.
    dataset: str | None = None


class Config(_PairMetadata, _ConfigInputFields):
    """One agent on one environment, as it was specified and as it was observed to be."""

    @property
    def components(self) -> tuple[ComponentRecord, ComponentRecord]:
        """The agent, then the environment."""
        return self.agent, self.environment

    @classmethod
    def from_input(cls, config: ConfigInput, metadata: ConfigMetadata) -> Config:
        """Join the input `config` with its observed `metadata`."""
        return cls(
            config=config.index,
            label=config.label,
            swept=dict(config.swept),
            agent=ComponentRecord.from_component(config.agent, metadata.agent),
            environment=ComponentRecord.from_component(config.environment, metadata.environment),
            budget=config.budget,
            load=config.load,
            dataset=config.dataset,
            **_get_pair_values(metadata),
        )

    def to_input(self) -> ConfigInput:
        """Return the input half of this record."""
        agent = self.agent.to_component("agent")
        environment = self.environment.to_component("environment")
        return ConfigInput(
            self.config,
            self.label,
            agent,
            environment,
            self.budget,
            self.swept,
            load=self.load,
            dataset=self.dataset,
        )

    def to_metadata(self) -> ConfigMetadata:
        """Return the observed half of this record."""
        return ConfigMetadata(
            agent=self.agent.to_metadata(),
            environment=self.environment.to_metadata(),
            **_get_pair_values(self),
        )


class HeldOutRecord(Record):
    """A held-out environment of a study, as it was specified."""

    label: str
    swept: dict[str, Any] = {}
    environment: ComponentRecord
    budget: BudgetSettings

    @classmethod
    def from_input(cls, held_out: HeldOutEnvironment) -> HeldOutRecord:
        """Return the record of `held_out`."""
        return cls(
            label=held_out.label,
            swept=dict(held_out.swept),
            environment=ComponentRecord.from_component(held_out.component, ComponentMetadata()),
            budget=held_out.budget,
        )

    def to_input(self) -> HeldOutEnvironment:
        """Return the input that this record stores."""
        component = self.environment.to_component("environment")
        return HeldOutEnvironment(self.label, component, self.budget, self.swept)


def _get_pair_values(metadata: _PairMetadata) -> dict[str, Any]:
    return {name: getattr(metadata, name) for name in _PairMetadata.model_fields}
