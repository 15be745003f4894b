"""Adapts a training script, a function that runs its own loop, to the agent interface."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, override

from greenlet import greenlet

from rlwire.agents.user_code.constructor import OFFERED, SUPPLIED
from rlwire.agents.user_code.script_env import Info, ScriptEnv
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.interfaces import ALSO_TRUNCATED, Capability, SnapshotSupport
from rlwire.glue.options import OptionTexts
from rlwire.glue.spaces import Space
from rlwire.glue.user_code.constructor import Supplies, UserConstructor, get_parameters

SCRIPT_PARAMETERS = ("env", "set_policy", "register_state")


class _ScriptSnapshot(NamedTuple):
    registered_state: Any
    step_count: int
    lost_step_count: int
    observation_space: Space  # A script may have seeded the spaces, and may sample from them.
    action_space: Space


class ScriptAgent:
    """An agent whose actions are those that a script passes to `env.step`.

    Attributes:
        train: The script with its arguments bound. It is called when the first episode starts.
        snapshot_support: When the session can take a snapshot of this agent.
    """

    snapshot_support = SnapshotSupport.NONE

    def __init__(self, name: str, supplies: Supplies) -> None:
        task = supplies["task"]()
        self.env = ScriptEnv(task, name)
        self.train: Callable[[], object] = lambda: None
        self._name = name
        self._step_limit = task.step_limit
        self._step_budget = supplies["step_budget"]()
        self._copy_count: int = supplies["num_envs"]()  # One call to `step` covers all copies.
        self._script = greenlet(self._run_script)
        self._step_count = 0
        self._lost_step_count = 0  # Steps that the script took, but that the budget omits.
        self._last_action: Any = None
        self._follows_policy = False  # True in evaluation, and if the script does not train.
        self._policy: Callable[[Any, Info], Any] | None = None
        self._observation: Any = None
        self._registered_state: Any = None
        self._restored_state: Any = None

    def set_policy(self, policy: Callable[..., Any]) -> None:
        """Register the function from an observation to an action that evaluation uses."""
        if any(parameter.name == "info" for parameter in get_parameters(policy)):
            self._policy = lambda observation, info: policy(observation, info=info)
        else:
            self._policy = lambda observation, _: policy(observation)

    def register_state[State](self, state: State) -> State:
        """Register the object that snapshots store. In a resumed run, return the stored one."""
        if self._registered_state is not None or self.env.has_been_reset:
            raise ProtocolError(
                f"{self._name} must call register_state once, before its first env.reset."
            )
        if state is None or isinstance(state, int | float | str | bytes):
            raise ProtocolError(
                f"{self._name} called register_state({state!r:.80}). Expected a mutable object, "
                "such as a dict, that holds the script's variables."
            )
        self._registered_state = state if self._restored_state is None else self._restored_state
        registered: State = self._registered_state
        return registered

    def start(self, observation: Any, info: Info) -> Any:
        """Return `observation` from the script's `env.reset`, and return its first action."""
        if self._follows_policy:
            if not (self._policy or self._script or self._script.dead):
                self._run_until_policy_is_set(observation, info)
            return self._apply_policy(observation, info)
        if self.env.in_episode:  # The loop abandoned an episode. The script sees a truncation.
            self.env.in_episode = False
            self._lost_step_count += 1
            self._script.switch((self._observation, 0.0, False, True, {}))
        action = self._begin_episode(observation, info)
        if not self._script.dead or self._step_count or not self._policy:
            return self._resolve_action(action)
        self._follows_policy = True
        return self._apply_policy(observation, info)

    def step(self, reward: float, observation: Any, info: Info) -> Any:
        """Return a transition from the script's `env.step`, and return its next action."""
        if self._follows_policy:
            return self._apply_policy(observation, info)
        self._step_count += self._copy_count
        self._observation = observation
        return self._resolve_action(self._script.switch((observation, reward, False, False, info)))

    def step_copies(self, results: list[Any], step_count: int) -> Any:
        """Like `step`, for a vector whose run has taken `step_count` steps, lost ones excluded."""
        self._lost_step_count += self._step_count + self._copy_count - step_count
        self._step_count = step_count - self._copy_count
        return self.step(0.0, results, {})

    def end(self, reward: float, observation: Any, terminated: bool, info: Info) -> None:
        """Return an episode's last transition from the script's `env.step`."""
        if self._follows_policy:
            return
        self._step_count += self._copy_count
        env = self.env
        env.in_episode = False
        env.is_budget_exhausted = self._step_count == self._step_budget
        truncated = info.pop(ALSO_TRUNCATED, False) or not terminated
        if env.is_budget_exhausted and not terminated:  # The budget does not end an episode.
            truncated = env.episode_steps == self._step_limit
        self._script.switch((observation, reward, terminated, bool(truncated), info))

    def cleanup(self) -> None:
        """Stop the script, which runs its `finally` blocks."""
        self.env.is_budget_exhausted = True
        if self._script and self.env.in_episode:
            self._script.throw()
        elif self._script:
            self._script.switch()

    def __getstate__(self) -> _ScriptSnapshot:
        if self._registered_state is None or self.env.in_episode or not self._script:
            raise pickle.PicklingError(
                f"{self._name} must have called register_state and be waiting in env.reset"
            )
        env = self.env
        return _ScriptSnapshot(
            self._registered_state,
            self._step_count,
            self._lost_step_count,
            env.observation_space,
            env.action_space,
        )

    def __setstate__(self, snapshot: _ScriptSnapshot) -> None:
        """Call the script again, and run it until it waits in `env.reset`."""
        self._discard_script()
        self._registered_state = None
        self._restored_state = snapshot.registered_state
        self._step_count = snapshot.step_count
        self._lost_step_count = snapshot.lost_step_count
        self._script.switch()
        if self._registered_state is None or self._script.dead:
            raise OptionError(
                f"{self._name} did not call register_state and then env.reset when it was resumed."
            )
        vars(self.env.observation_space).update(vars(snapshot.observation_space))
        vars(self.env.action_space).update(vars(snapshot.action_space))

    def _resolve_action(self, action: Any) -> Any:
        """Return the result of a switch to the script, or its last action if it has finished.

        A script that counts its own steps finishes early by those that a disconnection has lost.
        """
        if not self._script.dead:
            self._last_action = action
        elif not 0 < self._step_budget <= self._step_count + self._lost_step_count:
            raise self._create_early_return_error()
        return self._last_action

    def _run_script(self, *_: object) -> None:
        self.train()

    def _discard_script(self) -> None:
        """Stop the script if it is running, so that the next switch calls it again."""
        if self._script:
            self._script.throw()
        self._script = greenlet(self._run_script)
        self.env.clear_episode()

    def _begin_episode(self, observation: Any, info: Info) -> Any:
        self._observation = observation
        self.env.reset_result = (observation, info)
        self.env.episode_steps = 0
        self.env.in_episode = True
        return self._script.switch()

    def _run_until_policy_is_set(self, observation: Any, info: Info) -> None:
        """Start a script that is evaluated before any training. None of its actions is taken."""
        self._script.switch()
        if self._script and not self._policy:  # It waits in `env.reset`.
            self._begin_episode(observation, info)

    def _apply_policy(self, observation: Any, info: Info) -> Any:
        if not self._policy:
            raise ProtocolError(f"{self._name} must call set_policy before it is evaluated.")
        return self._policy(observation, info)

    def _create_early_return_error(self) -> ProtocolError:
        if not self._step_count:
            return ProtocolError(
                f"{self._name} returned without calling env.step or set_policy. Expected a "
                "training loop, or a call to set_policy."
            )
        return ProtocolError(
            f"{self._name} returned after {self._step_count:,} steps, before the budget was "
            f"exhausted. Pass --steps {self._step_count}, or take the parameter total_steps and "
            "loop for that many steps."
        )


class EvaluatedScriptAgent(ScriptAgent):
    """A script that registers a policy. The script is suspended while the policy is evaluated."""

    def set_learning(self, learning: bool) -> None:
        """Switch between running the script and following its policy."""
        only_sets_policy = self._script.dead and not self._step_count
        self._follows_policy = only_sets_policy or not learning


class ScriptConstructor(UserConstructor):
    """Binds a script's arguments, and wraps it in a `ScriptAgent`."""

    def __init__(self, target: Any, name: str) -> None:
        super().__init__(target, name, (*SCRIPT_PARAMETERS, *SUPPLIED), offer=OFFERED)
        self.isolated = True

    @override
    def get_capabilities(self) -> frozenset[Capability]:
        return frozenset({Capability.LEARNING} if "set_policy" in self.supplied else ())

    @override
    def make(self, options: OptionTexts, supplies: Supplies) -> ScriptAgent:
        agent_class = EvaluatedScriptAgent if "set_policy" in self.supplied else ScriptAgent
        agent = agent_class(self.name, supplies)
        if "register_state" in self.supplied:
            agent.snapshot_support = SnapshotSupport.BETWEEN_EPISODES
            agent.env.requires_single_reset_site = True
        script_supplies = {
            **supplies,
            "env": lambda: agent.env,
            "set_policy": lambda: agent.set_policy,
            "register_state": lambda: agent.register_state,
        }
        arguments = self.build_arguments(options, script_supplies)
        agent.train = functools.partial(self.target, **arguments)
        return agent
