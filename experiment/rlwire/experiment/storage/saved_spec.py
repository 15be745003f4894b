"""The spec `saved:DIR`, and the factory of its frozen sessions."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, override
from urllib.parse import parse_qsl, urlencode

from pydantic import Field

from rlwire.experiment.config.specs import FactoryOptions, Spec
from rlwire.experiment.storage.player_results import select_saved_player
from rlwire.experiment.storage.results import load
from rlwire.experiment.storage.run_selection import BEST, select_run
from rlwire.experiment.storage.saved_agents import SavedAgent
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent, AgentFactory, Capability, Description, Role, RunInfo
from rlwire.glue.options import Options, OptionTexts, format_options, parse_options, validate
from rlwire.glue.task import Task
from rlwire.glue.user_code.loading import resolve_spec_path

_PREFIX = "saved:"
_QUERY_START = "?config="


class SavedOptions(Options):
    """The options of `saved:DIR`, which are the parameters of `Results.load_agent`."""

    config: int | str | None = Field(None, description="An index, a label or best.")
    player: str | None = Field(None, description="In a game, the player whose agent it is.")
    run: int | str = Field(BEST, description="An index or best.")
    agent: str | None = Field(None, description="The agent's code, if it has moved.")
    normalize: bool = Field(True, description="Whether the saved statistics are applied.")
    trust: bool = Field(False, description="Whether another user's directory may run code.")


@dataclass(frozen=True)
class SavedSpec(Spec):
    """`saved:DIR`: one frozen agent from a results directory.

    Its options decide which code it runs, so they are bound into its text, as in
    `saved:/results/trained?config=0&run=3`. The best run is thereby chosen only once.
    """

    seat: str = field(default="", compare=False)  # The player that it is to play, if known.
    is_python = True

    @override
    def assign_to_player(self, player: str) -> Spec:
        return replace(self, seat=player)

    @override
    def bind_options(
        self, role: Role, options: Mapping[str, Any], base_directory: Path
    ) -> tuple[Spec, Mapping[str, Any]]:
        if role != "agent":
            raise OptionError(f"{self.text} is an agent, not an environment.")
        path, settings = self._parse_text(options)
        directory = (base_directory / path.expanduser()).resolve()
        results = select_saved_player(load(directory), settings.player, self.seat)
        settings = settings.model_copy(update={"player": results.player})
        selection = select_run(results, settings.config, settings.run)
        bound_options: dict[str, Any] = {"config": selection.config, "run": selection.run}
        bound_options |= settings.model_dump(exclude={"config", "run"}, exclude_defaults=True)
        if settings.agent:
            bound_options["agent"] = resolve_spec_path(settings.agent, base_directory)
        query = urlencode(format_options(bound_options), safe="/:")
        spec = SavedSpec(f"{_PREFIX}{directory}?{query}")
        _ = spec.saved_agent  # A mistake shows before any process starts.
        return spec, {}

    @cached_property
    def saved_agent(self) -> SavedAgent:
        """The agent as it was first read. It is pickled with the spec, for workers and servers."""
        directory, settings = self._parse_text({})
        results = select_saved_player(load(directory), settings.player)
        selection = select_run(results, settings.config, settings.run)
        return SavedAgent.from_results(
            results, selection, settings.agent, settings.trust, "-A trust=true"
        )

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        _, settings = self._parse_text({})
        return SavedAgentFactory(self.saved_agent, settings.normalize, options.is_served)

    @override
    def runs_user_code(self, options: OptionTexts) -> bool:
        component = self.saved_agent.component
        return component.spec.runs_user_code(component.options)

    @override
    def list_code_references(self) -> list[object]:
        return self.saved_agent.component.list_code_references()

    @override
    def describe_risk(self, options: OptionTexts) -> str:
        return f"run the agent named by {self.text:.200}"

    def _parse_text(self, overrides: Mapping[str, Any]) -> tuple[Path, SavedOptions]:
        path, separator, query = self.text.removeprefix(_PREFIX).partition(_QUERY_START)
        if not path:
            raise OptionError("saved: needs a results directory, as in saved:results/trained.")
        options = parse_options(dict(parse_qsl(separator.removeprefix("?") + query)))
        return Path(path), validate(SavedOptions, {**options, **overrides}, f"{_PREFIX}{path}")


class SavedAgentFactory(AgentFactory):
    """Opens frozen sessions of one saved agent.

    Args:
        saved_agent: The agent.
        normalize: Whether to apply its normalization statistics.
        is_served: Whether the sessions' requests come from a client of a server.
    """

    def __init__(self, saved_agent: SavedAgent, normalize: bool, is_served: bool) -> None:
        self.saved_agent = saved_agent
        self._normalize = normalize
        self._factory = saved_agent.create_factory(is_served)
        self.name = f"saved {self._factory.name}"
        run = saved_agent.planned_run
        self._digest = hashlib.sha256((run.state or b"") + run.normalization).hexdigest()[:12]

    @override
    def describe(self) -> Description:
        description = self._factory.describe()
        saved = self.saved_agent
        code_version = "" if self._factory.builtin else f"{description.version}+"
        return replace(
            description,
            name=self.name,
            version=code_version + self._digest,  # `resume` thus notices another agent.
            summary=f"The frozen agent of run {saved.selection.run} of {saved.config.label}.",
            options=(),
            capabilities=description.capabilities & {Capability.VALUES, Capability.LEARNING},
        )

    @override
    def check_options(self, options: OptionTexts) -> None:
        if options:
            raise OptionError(
                f"{self.name} is frozen, so a session cannot set {next(iter(options))!r:.80}. "
                "Choose the agent when its server starts."
            )

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        self.check_options(options)
        session = self.saved_agent.open_session(self._factory, seeds, task, self._normalize)
        selection = self.saved_agent.selection
        session.options = format_options({"config": selection.config, "run": selection.run})
        return session
