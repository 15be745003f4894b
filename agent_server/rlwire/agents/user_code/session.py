"""A session with one instance of a user's agent in each lane."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, override

import numpy as np
from gymnasium import spaces

from rlwire.agents.user_code.constructor import (
    detect_capabilities,
    has_method,
    inspect_method_keywords,
)
from rlwire.agents.user_code.directories import open_run_directory
from rlwire.agents.user_code.script import ScriptAgent
from rlwire.glue.arrays import Batch, Floats, Ints
from rlwire.glue.datasets import convert_to_columns
from rlwire.glue.errors import Diverged, OptionError, ProtocolError
from rlwire.glue.interfaces import Agent, Decision, RunInfo, SnapshotSupport, Timestep
from rlwire.glue.metrics import MetricLog, take_columns
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import FIRST, MID, TERMINATED, Task, Transitions
from rlwire.glue.user_code import pickling
from rlwire.glue.user_code.base import UserFactory, UserSession
from rlwire.glue.user_code.constructor import Supplies
from rlwire.glue.user_code.global_rngs import GlobalRngs
from rlwire.glue.user_code.loading import wrap_user_error
from rlwire.glue.user_code.values import (
    BatchWriter,
    copy_space_with_rng,
    copy_value,
    make_batch_reader,
)


@dataclass
class _LaneContext:
    """The objects that rlwire supplies to the agent of one lane."""

    rng: np.random.Generator
    inactive_rng_state: Any  # Swapped with the state of `rng` when learning is toggled.
    log: MetricLog
    output_directory: Path | None = None
    total_steps: int | None = None  # Set if the agent received it.
    is_cleaned_up: bool = False
    cleanup_error: BaseException | None = None  # Raised when the session closes.


class PythonAgent(UserSession, Agent):
    """Adapts agents that have `start`, `step` and `end` methods to the batched interface."""

    ignores_step_budget = True  # Until an agent receives the budget.
    _pickle_support = SnapshotSupport.ANY_STEP

    def __init__(
        self,
        factory: UserFactory,
        options: OptionTexts,
        seeds: Sequence[int],
        task: Task,
        runs: Sequence[RunInfo],
    ) -> None:
        self._task = task
        self._runs = runs
        self._contexts: list[_LaneContext] = []
        self._is_learning = True
        self._has_stepped = False
        self._training_log_entries: list[Any] = []
        self._read_observations = make_batch_reader(task.observations)
        self._writer = BatchWriter(task.actions, len(seeds), "action", factory.name)
        self._batch_size = len(seeds)
        self._decision = Decision(self._writer.get_rows(self._batch_size))
        self.trusted = self._writer.validates_values
        super().__init__(factory, options, seeds)
        self._inactive_global_rngs = self._global_rngs.create_independent()
        self._cleanups.callback(lambda: self._inactive_global_rngs.close())
        self.logs_on_finish = self.logs and has_method(self._instances[0], "cleanup")

    @override
    def _add_lane(self, seed: int) -> None:
        lane = len(self._contexts)
        bit_generator = np.random.PCG64(seed)
        rng = np.random.Generator(bit_generator)
        context = _LaneContext(rng, bit_generator.jumped().state, MetricLog())
        self._contexts.append(context)
        run = self._runs[lane] if self._runs else RunInfo(0)
        task = replace(
            self._task,
            observation_space=copy_space_with_rng(self._task.observation_space, rng),
            action_space=copy_space_with_rng(self._task.action_space, rng),
        )
        supplies: Supplies = {
            "task": lambda: task,
            "observation_space": lambda: task.observation_space,
            "action_space": lambda: task.action_space,
            "rng": lambda: rng,
            "seed": lambda: seed % 2**32,  # Many libraries accept only 32-bit seeds.
            "log": lambda: self._supply_log(context),
            "run": lambda: run.number,
            "folder": lambda: self._supply_output_directory(context, run),
            "total_steps": lambda: self._supply_total_steps(context, run),
            # These two are for `ScriptAgent`, which does not expose them.
            "step_budget": lambda: run.steps,
            "num_envs": lambda: run.num_envs,
        }
        with self._enter_user_code():
            agent = self._factory.constructor.make(self._user_options, supplies)
        if self._instances and agent is self._instances[0]:
            raise OptionError(f"{self._name} must make a new agent each time: each run needs one.")
        self._instances.append(agent)
        if has_method(agent, "cleanup"):
            self._cleanups.callback(self._close_lane, lane)
        if lane == 0:
            self.capabilities = detect_capabilities(agent, self._name)
            self.learns_offline = has_method(agent, "learn_offline")
            self.suspends = isinstance(agent, ScriptAgent)
            self._extras = inspect_method_keywords(agent, self._name)
            self._end_handles_truncation = bool({"terminated", "truncated"} & {*self._extras.end})
            self._step_has_no_extras = not self._extras.step
            self.wants_info = any("info" in parameters for parameters in self._extras)

    def _supply_log(self, context: _LaneContext) -> MetricLog:
        self.logs = True
        return context.log

    def _supply_output_directory(self, context: _LaneContext, run: RunInfo) -> Path:
        served_run = run.number if self._runs and self._factory.served else None
        directory = open_run_directory(run.folder, served_run, lambda: self._has_stepped)
        context.output_directory = self._cleanups.enter_context(directory)
        return context.output_directory

    def _supply_total_steps(self, context: _LaneContext, run: RunInfo) -> int | None:
        is_optional = self._factory.constructor.parameters["total_steps"].default is None
        if not (run.steps or is_optional):
            raise OptionError(
                f"{self._name} takes total_steps, but there is no step budget. "
                "Give --steps, or set the option total_steps."
            )
        self.ignores_step_budget = False
        context.total_steps = run.steps or None
        return context.total_steps

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        if not self._global_rngs.ready:
            self._global_rngs.swap_in()
        step_types = timestep[0].tobytes()  # Indexing is faster than attribute access.
        rewards = timestep[1].tolist()
        observations = self._read_observations(timestep[2])
        write_action = self._writer.write_value
        if len(step_types) != self._batch_size:
            self._batch_size = len(step_types)
            self._decision = Decision(self._writer.get_rows(self._batch_size))
        decision = self._decision
        index = 0
        for lane in lanes.tolist():
            agent = self._instances[lane]
            step_type = step_types[index]
            action = None
            try:
                if step_type == MID and self._step_has_no_extras:
                    action = agent.step(rewards[index], observations[index])
                else:
                    action = self._dispatch_step(
                        agent, step_type, rewards[index], observations[index], timestep, index
                    )
                if step_type < TERMINATED:
                    write_action(index, lane, action)
            except (Exception, SystemExit) as error:
                if not (isinstance(error, Diverged) or is_non_finite(action)):
                    raise wrap_user_error(error, self._name)  # noqa: B904
                decision = Decision(decision.actions, [*decision.diverged, lane])
            index += 1  # noqa: SIM113  This is faster than `enumerate` for a single lane.
        return decision

    def _dispatch_step(
        self,
        agent: Any,
        step_type: int,
        reward: float,
        observation: Any,
        timestep: Timestep,
        index: int,
    ) -> Any:
        """Call `start`, `step` or `end`, with the optional arguments that it declares."""
        if step_type == FIRST:
            self._has_stepped = True
            method = agent.start
            arguments = [observation]
            extras = self._extras.start
        elif step_type == TERMINATED or (step_type != MID and self._end_handles_truncation):
            method = agent.end
            arguments = [reward]
            extras = self._extras.end
        else:  # As in RL-Glue, a time limit is an ordinary step, so that the agent bootstraps.
            method = agent.step
            arguments = [reward, observation]
            extras = self._extras.step
        keywords = {}
        for name, key in extras.items():
            if key == "info":
                keywords[name] = copy_value(dict(timestep.info[index])) if timestep.info else {}
            elif key == "action_mask":
                keywords[name] = self._get_action_mask(timestep, index)
            elif key == "observation":
                keywords[name] = observation
            else:
                keywords[name] = (step_type == TERMINATED) == (key == "terminated")
        return method(*arguments, **keywords)

    def _get_action_mask(self, timestep: Timestep, index: int) -> Any:
        if timestep.masks is not None:
            return timestep.masks[index].astype(bool)
        space = self._task.action_space
        return np.ones(space.n, bool) if isinstance(space, spaces.Discrete) else None

    @override
    def learn_offline(self, lane: int, dataset: Transitions) -> bool:
        self._has_stepped = True
        columns = convert_to_columns(self._task, dataset)
        with self._enter_user_code():
            try:
                self._instances[lane].learn_offline(columns)
            except Diverged:
                return True
        return False

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return take_columns([context.log for context in self._contexts], lanes.tolist())

    @override
    def finish_runs(self, lanes: Ints) -> Mapping[str, Floats]:
        for lane in lanes.tolist():
            log = self._contexts[lane].log
            reported_entries = copy.deepcopy(log.entries)
            self._global_rngs.swap_in()
            self._clean_up_lane(lane)
            log.entries = {
                name: entry
                for name, entry in log.entries.items()
                if entry != reported_entries.get(name)
            }
        return self.take_metrics(lanes)

    def _clean_up_lane(self, lane: int) -> None:
        """Call `cleanup` once. Defer its error, which would end the other lanes of a server."""
        context = self._contexts[lane]
        if not context.is_cleaned_up and has_method(self._instances[lane], "cleanup"):
            context.is_cleaned_up = True
            try:
                self._instances[lane].cleanup()
            except (Exception, SystemExit) as error:
                context.cleanup_error = error

    def _close_lane(self, lane: int) -> None:
        self._clean_up_lane(lane)
        if error := self._contexts[lane].cleanup_error:
            raise error

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        bit_generator = self._contexts[lane].rng.bit_generator
        rng_state = bit_generator.state  # The run must not change if `values` draws numbers.
        self._swap_global_rngs()
        try:
            rows = [
                copy_value(self._call_method(lane, "values", observation))
                for observation in self._read_observations(observations)
            ]
        finally:
            self._swap_global_rngs()
            bit_generator.state = rng_state
        try:
            return np.array(rows, np.float64).reshape(len(rows), -1)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ProtocolError(f"{self._name}.values must return numbers: {error}") from None

    @override
    def set_learning(self, learning: bool) -> None:
        # The agent's own `set_learning` always runs with the evaluation generators active.
        if learning == self._is_learning:
            return
        if learning:
            self._call_set_learning(True)
        self._swap_global_rngs()
        for context in self._contexts:
            active_state = context.rng.bit_generator.state
            context.rng.bit_generator.state = context.inactive_rng_state
            context.inactive_rng_state = active_state
        self._is_learning = learning
        if learning:  # Discard the values that were logged during evaluation.
            for context, entries in zip(self._contexts, self._training_log_entries, strict=True):
                context.log.entries = entries
        else:
            entries = [context.log.entries for context in self._contexts]
            self._training_log_entries = copy.deepcopy(entries)
            self._call_set_learning(False)

    def reseed_generators(self, seeds: Sequence[int]) -> None:
        """Restart each lane's active `rng`, and the active global generators, from `seeds`."""
        for context, seed in zip(self._contexts, seeds, strict=True):
            context.rng.bit_generator.state = np.random.PCG64(seed).jumped().state
        if self._seeds_globals:
            self._global_rngs.close()
            self._global_rngs = GlobalRngs(seeds[0])

    def get_instance(self, lane: int) -> Any:
        """Return the user's object in `lane`."""
        return self._instances[lane]

    def _call_set_learning(self, learning: bool) -> None:
        for lane in range(len(self._contexts)):
            self._call_method(lane, "set_learning", learning)

    def _swap_global_rngs(self) -> None:
        active_rngs = self._global_rngs
        self._global_rngs = self._inactive_global_rngs
        self._inactive_global_rngs = active_rngs
        self._global_rngs.swap_in()

    @override
    def get_state(self, lane: int) -> bytes:
        return self._call_bytes_method(lane, "get_state")

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        self._call_method(lane, "set_state", state)
        agent = self._instances[lane]
        # A saved Stable-Baselines3 agent includes its options.
        if isinstance(agent, ScriptAgent) and (texts := getattr(agent, "option_texts", None)):
            self.options = self._factory.constructor.get_effective_options(texts)

    @override
    def _detect_snapshot_support(self) -> SnapshotSupport:
        if isinstance(agent := self._instances[0], ScriptAgent):
            return agent.snapshot_support
        return super()._detect_snapshot_support()

    @override
    def _get_lane_state(self, lane: int) -> Any:
        context = self._contexts[lane]
        return {
            "total_steps": context.total_steps,
            "rng": context.rng.bit_generator.state,
            "inactive_rng": context.inactive_rng_state,
            "inactive_global_rngs": self._inactive_global_rngs.get_state(),
            "log": context.log.entries,
        }

    @override
    def _set_lane_state(self, lane: int, state: Any) -> None:
        context = self._contexts[lane]
        if state["total_steps"] != context.total_steps:
            raise OptionError(
                f"the snapshot of {self._name} has total_steps {state['total_steps']}, "
                f"but this run has total_steps {context.total_steps}."
            )
        context.rng.bit_generator.state = state["rng"]
        context.inactive_rng_state = state["inactive_rng"]
        context.log.entries = state["log"]
        self._inactive_global_rngs.set_state(state["inactive_global_rngs"])

    @override
    def _get_named_objects(self, lane: int) -> dict[str, Any]:
        context = self._contexts[lane]
        agent = self._instances[lane]
        named = {"agent": agent, "rng": context.rng, "log": context.log}
        if context.output_directory:
            named["folder"] = context.output_directory
        if isinstance(agent, ScriptAgent):
            named["env"] = agent.env
        return named

    @override
    def _get_object_states(self, lane: int) -> list[Any]:
        return (
            [] if self._has_snapshot_methods else [pickling.get_object_state(self._instances[lane])]
        )

    @override
    def _set_object_states(self, lane: int, states: list[Any]) -> None:
        (state,) = states
        pickling.set_object_state(self._instances[lane], state)


def is_non_finite(action: Any) -> bool:
    """Return whether `action` is numeric and holds an infinity or NaN."""
    try:
        return action is not None and not np.isfinite(np.asarray(action, float)).all()
    except TypeError, ValueError, RuntimeError:
        return False
