"""Reads a study: named agents and environments, with sweeps over their options."""

import itertools
import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tomli_w
from pydantic import BaseModel, Field, model_validator

from rlwire.agents.registry import EXPLORING_AGENTS
from rlwire.experiment.config.components import Component, make_component
from rlwire.experiment.config.inputs import ConfigInput, Experiment, HeldOutEnvironment
from rlwire.experiment.config.lineups import check_player_key, combine_members, format_lineup_label
from rlwire.experiment.config.sources import SOURCE_SETTINGS, resolve_source
from rlwire.experiment.config.specs import BuiltinSpec
from rlwire.experiment.config.sweeps import MAX_CONFIGS, Point, Sweep, combine_factors
from rlwire.experiment.config.validation import (
    DEFAULT_EVALUATION_EPISODES,
    BudgetSettings,
    Settings,
)
from rlwire.glue.errors import LimitError, OptionError, format_suggestion
from rlwire.glue.interfaces import Role
from rlwire.glue.loop.games.entries import OTHER_PLAYERS
from rlwire.glue.options import format_option, validate
from rlwire.glue.transport.address import read_file
from rlwire.glue.user_code.loading import resolve_spec_path

_MAX_BYTES = 2**20
_SECTIONS = ("agents", "environments", "players")


class _ComponentTable(Sweep):
    use: Any = None  # `make_component` validates it.
    label: str | None = Field(None, min_length=1)


class _AgentTable(_ComponentTable):
    load: str | None = Field(None, min_length=1)
    dataset: str | None = Field(None, min_length=1)


class _EnvironmentTable(_ComponentTable, BudgetSettings):
    held_out: bool = False

    @model_validator(mode="after")
    def _reject_held_out_budget(self) -> Self:
        if self.held_out and (self.episodes or self.steps):
            raise ValueError("a held-out environment is only evaluated, so it takes no budget")
        return self


class _StudyTable(Settings):
    agents: Any = None
    environments: Any = None
    players: dict[str, Any] = {}  # A section of agents for each named player.


class Variant(NamedTuple):
    """An agent or an environment at one point of its sweep."""

    component: Component
    swept: dict[str, Any]
    label: str
    budget: Mapping[str, Any]  # The budget settings in an environment's table.
    sources: Mapping[str, str]  # The settings `load` and `dataset` in an agent's table.
    is_held_out: bool


@dataclass(frozen=True)
class Study:
    """A validated study.

    Attributes:
        settings: The top-level settings, as written.
        agents: Every variant of every agent.
        environments: Every variant of every environment.
        text: The study as TOML. Empty if TOML cannot represent it.
        path: The file's absolute path, or only a name if the study was a dict.
    """

    settings: dict[str, Any]
    agents: list[Variant]
    environments: list[Variant]
    text: str
    path: str

    def get_default_settings(self) -> dict[str, Any]:
        """Return an evaluation if the ranking needs one, and every agent is known to support it."""
        specs = [agent.component.spec for agent in self.agents]
        is_ranking = len(specs) > 1 and all(isinstance(spec, BuiltinSpec) for spec in specs)
        if is_ranking and any(spec.text in EXPLORING_AGENTS for spec in specs):
            return {"evaluate": DEFAULT_EVALUATION_EPISODES}
        return {}

    def make_experiment(self, settings: Settings, overrides: Mapping[str, Any]) -> Experiment:
        """Pair every agent with every environment.

        Args:
            settings: The validated settings. An environment's own budget overrides theirs.
            overrides: The caller's keywords, which override both budgets.
        """
        configs: list[ConfigInput] = []
        held_out = []
        training_count = sum(not environment.is_held_out for environment in self.environments)
        for environment in self.environments:
            budget = settings.get_budget(environment.budget, overrides)
            if environment.is_held_out:
                step_limit = BudgetSettings(max_steps=budget.max_steps)
                held_out.append(
                    HeldOutEnvironment(
                        environment.label, environment.component, step_limit, environment.swept
                    )
                )
                continue
            suffix = f" on {environment.label}" if training_count > 1 else ""
            for agent in self.agents:
                config = ConfigInput(
                    index=len(configs),
                    label=agent.label + suffix,
                    agent=agent.component,
                    environment=environment.component,
                    budget=budget,
                    swept=agent.swept | environment.swept,
                    **agent.sources,
                )
                configs.append(config)
        if held_out and not settings.save_agents:
            raise OptionError("a study with a held-out environment needs save_agents to be true.")
        return Experiment(settings, tuple(configs), self.path, self.text, tuple(held_out))


def read_study(study: str | os.PathLike[str] | Mapping[str, Any]) -> Study:
    """Read a TOML file, or a dict of the same shape with paths from the working directory."""
    if isinstance(study, Mapping):
        return _read_dict(study)
    path = Path(study).expanduser()
    if path.is_file() and (size := path.stat().st_size) > _MAX_BYTES:
        raise LimitError(f"{path} has {size:,} bytes, but a study may have at most 1 MiB.")
    try:
        text = read_file(path, "study").decode("utf-8-sig")
        return _parse_study(tomllib.loads(text), path.resolve().parent, text, str(path.resolve()))
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8 text. TOML files must be saved as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}.") from None
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None


def _read_dict(mapping: Mapping[str, Any]) -> Study:
    data = _to_toml_types(mapping)
    sections = [*map(data.get, _SECTIONS), *_list_tables(data.get("players"))]
    component_tables = [table for section in sections for table in _list_tables(section)]
    for table in (data, *component_tables):
        for key in [key for key, value in table.items() if value is None]:
            del table[key]  # As for a keyword, None selects the default.
    study = _parse_study(data, Path.cwd(), "", "study.toml")
    for table in _list_tables(data.get("agents")):  # The copy is stored in another directory.
        table |= {
            name: resolve_source(table[name], Path.cwd()) for name in table.keys() & SOURCE_SETTINGS
        }
    try:
        return replace(study, text=tomli_w.dumps(_to_toml_types(data | study.settings, Path.cwd())))
    except TypeError:  # It contains a class, or an option that is None.
        return study


def _to_toml_types(value: Any, base_directory: Path | None = None) -> Any:
    """Convert `value` to TOML's types. With `base_directory`, make paths of code absolute."""
    if isinstance(value, Mapping):
        return {str(key): _to_toml_types(item, base_directory) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_to_toml_types(item, base_directory) for item in value]
    if isinstance(value, str | os.PathLike):
        return resolve_spec_path(str(value), base_directory) if base_directory else str(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _list_tables(section: object) -> list[dict[str, Any]]:
    values = section.values() if isinstance(section, dict) else ()
    return [table for table in values if isinstance(table, dict)]


def _parse_study(data: Mapping[str, Any], base_directory: Path, text: str, path: str) -> Study:
    study_table = _validate_table(_StudyTable, data, "")
    agents = _list_lineups(study_table, base_directory)
    environment_tables = _validate_section(
        _EnvironmentTable, study_table.environments, "environments"
    )
    environments = _list_variants("environment", environment_tables, base_directory)
    _check_config_count(len(agents) * len(environments))
    settings = {key: value for key, value in data.items() if key not in _SECTIONS}
    settings |= _resolve_sources(study_table, base_directory)
    if all(environment.is_held_out for environment in environments):
        raise OptionError("every environment is held out, expected at least one for training.")
    if any(environment.is_held_out for environment in environments):
        settings.setdefault("save_agents", True)
    return Study(settings, agents, environments, text, path)


def _resolve_sources(table: BaseModel, base_directory: Path) -> dict[str, str]:
    return {
        name: resolve_source(source, base_directory)
        for name in sorted(SOURCE_SETTINGS)
        if (source := getattr(table, name, None))
    }


def _list_lineups(study_table: _StudyTable, base_directory: Path) -> list[Variant]:
    """Return every variant of `agents`, in every combination with those of the named players."""
    sections = dict(study_table.players)
    for player in sections:
        check_player_key(player)
    if study_table.agents is not None or not sections:
        sections = {OTHER_PLAYERS: study_table.agents, **sections}
    variants = {}
    for key, section in sections.items():
        player = "" if key == OTHER_PLAYERS else key
        # Only the tables under `agents` have the keys `load` and `dataset`.
        model = _ComponentTable if player else _AgentTable
        tables = _validate_section(model, section, _get_section_name("agent", player))
        variants[key] = _list_variants("agent", tables, base_directory, player)
    _check_config_count(math.prod(map(len, variants.values())))
    lineups = []
    for combination in itertools.product(*variants.values()):
        members = dict(zip(variants, combination, strict=True))
        lineup = combination[0]._replace(
            component=combine_members({key: each.component for key, each in members.items()}),
            swept={name: value for each in combination for name, value in each.swept.items()},
            label=format_lineup_label({key: each.label for key, each in members.items()}),
        )
        lineups.append(lineup)
    return lineups


def _get_section_name(role: Role, player: str) -> str:
    return f"players.{player}" if player else f"{role}s"


def _list_variants(
    role: Role, tables: Mapping[str, _ComponentTable], base_directory: Path, player: str = ""
) -> list[Variant]:
    section = _get_section_name(role, player)
    variants: list[Variant] = []
    names_by_label: dict[str, str] = {}
    for name, table in tables.items():
        if (other_name := names_by_label.setdefault(table.label or name, name)) != name:
            raise OptionError(f"{section}.{name} has the same label as {section}.{other_name}.")
        factors = table.list_factors(f"{section}.{name}")
        _check_config_count(len(variants) + math.prod(map(len, factors)))
        for point in combine_factors(factors):
            variants.append(_make_variant(role, name, table, point, base_directory, player))
    return variants


def _make_variant(
    role: Role, name: str, table: _ComponentTable, point: Point, base_directory: Path, player: str
) -> Variant:
    source = name if table.use is None else table.use
    try:
        component = make_component(
            role, source, table.options | point, base_directory, table.label or name, player
        )
    except OptionError as error:
        hint = "" if table.use else ' To name it apart from its table, set use = "NAME".'
        raise OptionError(f"{_get_section_name(role, player)}.{name}: {error}{hint}") from None
    prefix = f"{role}.{player}." if player else f"{role}."
    assignments = (f"{key}={format_option(value)}" for key, value in point.items())
    return Variant(
        component,
        swept={prefix + key: value for key, value in point.items()},
        label=" ".join([component.label, *assignments]),
        budget=dict(table.get_budget()) if isinstance(table, BudgetSettings) else {},
        sources=_resolve_sources(table, base_directory),
        is_held_out=isinstance(table, _EnvironmentTable) and table.held_out,
    )


def _check_config_count(config_count: int) -> None:
    if config_count > MAX_CONFIGS:
        raise LimitError(
            f"the sweeps make {config_count:,} configurations or more. "
            f"The limit is {MAX_CONFIGS:,}."
        )


def _validate_section[Validated: BaseModel](
    model: type[Validated], section: object, section_name: str
) -> dict[str, Validated]:
    if not (isinstance(section, dict) and 0 < len(section) == len(_list_tables(section))):
        raise OptionError(
            f"{section_name} needs at least one named table, such as [{section_name}.NAME]."
        )
    return {
        name: _validate_table(model, table, f"{section_name}.{name}.")
        for name, table in section.items()
    }


def _validate_table[Validated: BaseModel](
    model: type[Validated], table: Mapping[str, Any], key_prefix: str
) -> Validated:
    for key in table:
        if key not in model.model_fields:
            hint = format_suggestion(key, model.model_fields)
            if key_prefix:
                hint += " An option goes under options, and a setting above the first table."
            raise OptionError(f"{key_prefix}{key} is not a key of a study. {hint}")
    return validate(model, table, key_prefix.removesuffix(".") or "the study")
