"""Matches configurations with stored ones by their labels and options, never by position."""

import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from rlwire.experiment.config.components import Component
from rlwire.experiment.config.inputs import ConfigInput
from rlwire.glue.interfaces import Role
from rlwire.glue.options import format_option, parse_options

_MatchKey = tuple[str, frozenset[tuple[str, str]]]  # A spec or a label, and some options.


def match_study_configs(
    stored_configs: Sequence[ConfigInput], study_configs: Sequence[ConfigInput]
) -> dict[int, ConfigInput]:
    """Find the stored configuration that each of an edited study's configurations continues.

    Two configurations can match if their specs, options and sources are equal. Among such
    candidates, equal labels are matched first, and then equal budgets.

    Returns:
        The stored configuration for each study configuration's index that has one.
    """
    candidates: dict[Hashable, list[ConfigInput]] = defaultdict(list)
    for config in stored_configs:
        candidates[_get_identity(config)].append(config)
    identities = {config.index: _get_identity(config) for config in study_configs}
    matches: dict[int, ConfigInput] = {}
    for attribute in ("label", "budget", None):
        for config in study_configs:
            if config.index in matches:
                continue
            unmatched = candidates[identities[config.index]]
            for position, candidate in enumerate(unmatched):
                if not attribute or getattr(candidate, attribute) == getattr(config, attribute):
                    matches[config.index] = unmatched.pop(position)
                    break
    return matches


class SavedConfigIndex:
    """Looks up the configurations of the results directory that `load` names."""

    def __init__(self, configs: Sequence[ConfigInput]) -> None:
        self._configs = configs
        self._agent_index = _ComponentIndex(configs, "agent")
        self._environment_indices: dict[Hashable, _ComponentIndex] = {}

    def find_matches(self, config: ConfigInput, use_labels: bool) -> list[ConfigInput]:
        """Return the saved configurations from whose agents `config` could start.

        Agents are matched by label and swept values, so that a fixed option such as `epsilon` may
        change, or else by spec and options. An agent saved on only one task matches any task.

        Args:
            config: The configuration that loads saved agents.
            use_labels: Whether its labels are the names of a study's tables.
        """
        if len(self._configs) == 1:
            return list(self._configs)
        agent_key = use_labels, _get_label_key(config, "agent"), _get_options_key(config.agent)
        if agent_key not in self._environment_indices:
            agent_matches = self._agent_index.find_matches(config, use_labels)
            self._environment_indices[agent_key] = _ComponentIndex(agent_matches, "environment")
        index = self._environment_indices[agent_key]
        if len(index.by_options) > 1:
            return index.find_matches(config, use_labels)
        return index.configs

    def find_completions(self, config: ConfigInput) -> list[ConfigInput]:
        """Return those that would match if `config` set more of its agent's options."""
        spec, options = _get_options_key(config.agent)
        return [
            candidate
            for (saved_spec, saved_options), candidates in self._agent_index.by_options.items()
            if saved_spec == spec and options <= saved_options
            for candidate in candidates
        ]


def list_differences(configs: Sequence[ConfigInput]) -> list[str]:
    """Return the names of the components and of the options in which `configs` differ."""
    names = []
    for role in ("agent", "environment"):
        specs, options = zip(
            *(_get_options_key(getattr(each, role)) for each in configs), strict=True
        )
        if len(set(specs)) > 1:
            names.append(f"the {role}")
        else:
            varying = frozenset.union(*options) - frozenset.intersection(*options)
            names += sorted({name for name, _ in varying})
    return names


class _ComponentIndex:
    """Configurations by the label and by the options of their agents, or their environments."""

    def __init__(self, configs: Sequence[ConfigInput], role: Role) -> None:
        self.configs = list(configs)
        self._role = role
        self.by_label: dict[_MatchKey, list[ConfigInput]] = defaultdict(list)
        self.by_options: dict[_MatchKey, list[ConfigInput]] = defaultdict(list)
        for config in configs:
            self.by_label[_get_label_key(config, role)].append(config)
            self.by_options[_get_options_key(getattr(config, role))].append(config)

    def find_matches(self, config: ConfigInput, use_labels: bool) -> list[ConfigInput]:
        """Return those with the same label, or else with the largest subset of its options."""
        if use_labels and (matches := self.by_label.get(_get_label_key(config, self._role))):
            return matches
        spec, options = _get_options_key(getattr(config, self._role))
        if matches := self.by_options.get((spec, options)):
            return matches
        subsets = [
            saved_options
            for saved_spec, saved_options in self.by_options
            if saved_spec == spec and saved_options <= options
        ]
        largest_size = max(map(len, subsets), default=0)
        largest_subsets = [subset for subset in subsets if len(subset) == largest_size]
        return [match for subset in largest_subsets for match in self.by_options[spec, subset]]


def _get_identity(config: ConfigInput) -> Hashable:
    sources = config.load, config.dataset
    return _get_options_key(config.agent), _get_options_key(config.environment), sources


def _get_options_key(component: Component) -> _MatchKey:
    return component.spec.text, _normalize_options(parse_options(component.user_options))


def _get_label_key(config: ConfigInput, role: Role) -> _MatchKey:
    swept = {key: value for key, value in config.swept.items() if key.startswith(f"{role}.")}
    return getattr(config, role).label, _normalize_options(swept)


def _normalize_options(options: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """Return `options` in a form in which 1 equals 1.0, and the order of keys is ignored."""
    values = json.loads(format_option(options), parse_float=_parse_number)
    return frozenset((name, json.dumps(value, sort_keys=True)) for name, value in values.items())


def _parse_number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value
