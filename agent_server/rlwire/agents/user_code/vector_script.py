"""Adapts a training script that takes `envs`, a Gymnasium `VectorEnv`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Never, override

from greenlet import greenlet
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from rlwire.agents.user_code.constructor import OFFERED, SUPPLIED
from rlwire.agents.user_code.script import EvaluatedScriptAgent
from rlwire.agents.user_code.script_copies import CopyResult, ScriptCopies
from rlwire.agents.user_code.script_env import Info
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.interfaces import Capability, SnapshotSupport
from rlwire.glue.options import OptionTexts
from rlwire.glue.spaces import Space
from rlwire.glue.user_code.constructor import Supplies, UserConstructor
from rlwire.glue.user_code.values import copy_space_with_rng

_PARAMETERS = ("envs", "set_policy", "register_state", "allow_snapshot")
_RESUME_PARAMETERS = {"register_state", "allow_snapshot"}


class ScriptVectorEnv(SyncVectorEnv):
    """The run's copies as a script sees them. `reset` ignores `seed`: the run's seeds apply."""

    def __init__(self, copies: ScriptCopies) -> None:
        create_members = [lambda member=member: member for member in copies.members]
        super().__init__(create_members, autoreset_mode=AutoresetMode.SAME_STEP)
        self._copies = copies

    @override
    def reset(self, *, seed: Any = None, options: Info | None = None) -> Any:
        self._copies.reset(options)
        return super().reset()

    @override
    def step(self, actions: Any) -> Any:
        self._copies.step(list(iterate(self.action_space, actions)))
        return super().step(actions)

    @override
    def __reduce__(self) -> Never:
        raise ProtocolError("envs cannot be copied or pickled. Use --num-envs for more copies.")


class _VectorScriptSnapshot(NamedTuple):
    registered_state: Any
    step_count: int
    lost_step_count: int
    results: list[CopyResult]
    spaces: tuple[Space, ...]  # A script may have seeded the spaces, and may sample from them.


class VectorScriptAgent(EvaluatedScriptAgent):
    """A script whose actions and observations in training are lists, with one item for each copy.

    Attributes:
        on_snapshot_point: Called when the script calls `allow_snapshot`. It may pickle this agent.
    """

    def __init__(self, name: str, supplies: Supplies) -> None:
        super().__init__(name, supplies)
        self._copies = ScriptCopies(self.env, self._copy_count, name)
        self.envs = ScriptVectorEnv(self._copies)
        self.envs.action_space = copy_space_with_rng(self.envs.action_space, supplies["rng"]())
        self.on_snapshot_point: Callable[[], None] = lambda: None
        self._is_resuming = False

    def allow_snapshot(self) -> None:
        """Mark the point in the script at which a snapshot is taken, and a resumed run starts."""
        if self._registered_state is None or not self.env.has_been_reset:
            raise ProtocolError(
                f"{self._name} must call register_state and envs.reset before allow_snapshot."
            )
        if self._is_resuming:
            self._is_resuming = False
            greenlet.getcurrent().parent.switch()  # The session restores the generators now.
        elif not (self._follows_policy or self.env.is_budget_exhausted):
            self.on_snapshot_point()

    def continue_script(self) -> None:
        """Run a restored script from `allow_snapshot` to its next step."""
        self._script.switch()

    def __getstate__(self) -> _VectorScriptSnapshot:  # type: ignore[override]
        results = [member.result for member in self._copies.members]
        return _VectorScriptSnapshot(
            self._registered_state,
            self._step_count,
            self._lost_step_count,
            results,
            self._get_spaces(),
        )

    def __setstate__(self, snapshot: _VectorScriptSnapshot) -> None:  # type: ignore[override]
        """Call the script again, and run it until it calls `allow_snapshot`."""
        self._discard_script()
        self._registered_state = None
        self._restored_state = snapshot.registered_state
        self._step_count = snapshot.step_count
        self._lost_step_count = snapshot.lost_step_count
        self._is_resuming = True
        self._begin_episode(snapshot.results, {})  # `envs.reset` returns the latest observations.
        if self._is_resuming or self._script.dead:
            raise OptionError(
                f"{self._name} did not call allow_snapshot before envs.step when it was resumed."
            )
        for space, saved_space in zip(self._get_spaces(), snapshot.spaces, strict=True):
            vars(space).update(vars(saved_space))

    def _get_spaces(self) -> tuple[Space, ...]:
        return self.env.observation_space, self.env.action_space, self.envs.action_space

    @override
    def _run_until_policy_is_set(self, observation: Any, info: Info) -> None:
        results = [CopyResult(None, (observation, info))] * self._copy_count
        super()._run_until_policy_is_set(results, {})

    @override
    def _apply_policy(self, observation: Any, info: Info) -> Any:
        if self._script.dead and isinstance(observation, list):  # It only called `set_policy`.
            raise ProtocolError(
                f"{self._name} returned without calling envs.step. A fixed policy takes only "
                "set_policy, and not envs."
            )
        return super()._apply_policy(observation, info)


class VectorScriptConstructor(UserConstructor):
    """Binds the arguments of a script that takes `envs`, and wraps it in a `VectorScriptAgent`."""

    def __init__(self, target: Any, name: str) -> None:
        super().__init__(target, name, (*_PARAMETERS, *SUPPLIED), offer=OFFERED)
        self.isolated = True
        resume_parameters = _RESUME_PARAMETERS.intersection(self.supplied)
        if len(resume_parameters) == 1:
            raise OptionError(
                f"{name} takes envs and {min(resume_parameters)}, but resuming needs both "
                "register_state and allow_snapshot."
            )

    @override
    def get_capabilities(self) -> frozenset[Capability]:
        learning = [Capability.LEARNING] if "set_policy" in self.supplied else []
        return frozenset([Capability.VECTOR, *learning])

    @override
    def make(self, options: OptionTexts, supplies: Supplies) -> VectorScriptAgent:
        agent = VectorScriptAgent(self.name, supplies)
        if "register_state" in self.supplied:
            agent.snapshot_support = SnapshotSupport.ANY_STEP
        script_supplies = {
            **supplies,
            "envs": lambda: agent.envs,
            "set_policy": lambda: agent.set_policy,
            "register_state": lambda: agent.register_state,
            "allow_snapshot": lambda: agent.allow_snapshot,
        }
        arguments = self.build_arguments(options, script_supplies)
        agent.train = functools.partial(self.target, **arguments)
        return agent
