"""The registry of rules, and the runner that applies them to a component."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.conformance import (
    agent_rules,
    common_rules,
    environment_rules,
    game_rules,
    repeatability_rules,
)
from rlwire.conformance.context import CheckContext, CheckWarning, SkipRule
from rlwire.conformance.noise_tasks import create_noise_tasks
from rlwire.conformance.rollouts import CheckSetup, Participant
from rlwire.glue.errors import RlwireError, format_error
from rlwire.glue.interfaces import Role


class Rule(NamedTuple):
    """One requirement of the protocol.

    Attributes:
        name: The name in the output.
        check: Returns a summary if the rule holds, and raises an RlwireError if it is violated.
            It may also raise CheckWarning or SkipRule. Its docstring is the rule's documentation.
        role: The only role to which the rule applies, or None for both. The rules for "game"
            replace those for "environment", and those in `_SINGLE_AGENT_RULES`.
    """

    name: str
    check: Callable[[CheckContext], str]
    role: Role | Literal["game"] | None = None

    @property
    def description(self) -> str:
        """The docstring of `check`, on one line."""
        return " ".join((inspect.getdoc(self.check) or "").split())


class RuleResult(NamedTuple):
    """The outcome of the rule named `rule`, with a one-line explanation."""

    status: Literal["ok", "warn", "skip", "FAIL"]
    rule: str
    detail: str


# In execution order. A rule may rely on the state that earlier rules store in the context.
RULES = (
    Rule("open", common_rules.check_open),
    Rule("description", common_rules.check_description),
    Rule("steps", common_rules.check_steps),
    Rule("turns", game_rules.check_turns, "game"),
    Rule("options", common_rules.check_options),
    Rule("seeds", repeatability_rules.check_seeds),
    Rule("lanes", repeatability_rules.check_lanes),
    Rule("capacity", common_rules.check_capacity),
    Rule("sessions", repeatability_rules.check_sessions),
    Rule("tasks", agent_rules.check_tasks, "agent"),
    Rule("values", agent_rules.check_values, "agent"),
    Rule("learning", agent_rules.check_learning, "agent"),
    Rule("state", agent_rules.check_state, "agent"),
    Rule("metrics", agent_rules.check_metrics, "agent"),
    Rule("masks", agent_rules.check_masks, "agent"),
    Rule("rewards", environment_rules.check_rewards, "environment"),
    Rule("byte-order", environment_rules.check_byte_order, "environment"),
    Rule("bounds", environment_rules.check_bounds, "environment"),
    Rule("masks", environment_rules.check_masks, "environment"),
    Rule("stationary", environment_rules.check_stationarity, "environment"),
    Rule("episodes", environment_rules.check_episodes, "environment"),
    Rule("frame", environment_rules.check_frame, "environment"),
    Rule("model", environment_rules.check_model, "environment"),
    Rule("starts", environment_rules.check_exploring_starts, "environment"),
    Rule("players", game_rules.check_players, "game"),
    Rule("truncation", game_rules.check_truncation, "game"),
    Rule("snapshots", game_rules.check_snapshots, "game"),
    Rule("snapshots", repeatability_rules.check_snapshots),
    Rule("message", common_rules.check_message),
    Rule("unclaimed", common_rules.check_unclaimed_capabilities),
    Rule("latency", common_rules.check_latency),
    Rule("closing", common_rules.check_closing),
)
_PREREQUISITE_RULES = ("open", "steps", "turns")  # If one fails, all later rules are skipped.
_SINGLE_AGENT_RULES = ("steps", "lanes", "capacity", "snapshots")


def run_rules(
    role: Role, step_count: int, component: Participant, environment: Participant | None = None
) -> Iterator[RuleResult]:
    """Apply each rule for `role` to `component`, and yield its result.

    Args:
        role: The role of `component`. An environment is tested with random actions.
        step_count: The number of steps in the longest rollout.
        component: The component to test.
        environment: The environment on which to test an agent, instead of the noise tasks.
    """
    if role == "environment":
        setup = CheckSetup(role, Participant(BuiltinAgentFactory("random"), {}), component)
    else:
        setup = CheckSetup(role, component, environment or Participant(create_noise_tasks()[0], {}))
    context = CheckContext(setup, step_count, selects_task=role == "agent" and not environment)
    skip_reason = ""
    for rule in RULES:
        if not _is_applicable(rule, context):
            continue
        if skip_reason:
            yield RuleResult("skip", rule.name, skip_reason)
            continue
        result = _run_rule(rule, context)
        yield result._replace(detail=" ".join(result.detail.split()))
        if result.status != "FAIL":
            continue
        if rule.name in _PREREQUISITE_RULES:
            skip_reason = f"the rule {rule.name} must pass first"
        elif not context.setup.is_reachable():
            skip_reason = "the server is unreachable"
        elif rule.name == "seeds":  # Every later comparison would fail for the same reason.
            context.setup = replace(context.setup, compares_runs=False)


def _is_applicable(rule: Rule, context: CheckContext) -> bool:
    role = context.setup.role
    task = getattr(context, "task", None)  # It is unknown until a session has opened.
    if role == "environment" and task and task.is_game:
        return rule.role == "game" or (rule.role is None and rule.name not in _SINGLE_AGENT_RULES)
    return rule.role in (None, role)


def _run_rule(rule: Rule, context: CheckContext) -> RuleResult:
    try:
        return RuleResult("ok", rule.name, rule.check(context))
    except SkipRule as reason:
        return RuleResult("skip", rule.name, str(reason))
    except CheckWarning as warning:
        return RuleResult("warn", rule.name, str(warning))
    except RlwireError as error:
        return RuleResult("FAIL", rule.name, format_error(error))
