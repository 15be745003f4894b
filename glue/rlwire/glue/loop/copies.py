"""Opens the copies of the environment on which one run trains, as the lanes of one session."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, override

from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.errors import OptionError, UnsupportedError, format_error
from rlwire.glue.forwarding import ForwardingEnvironment
from rlwire.glue.interfaces import Environment, EnvironmentFactory, Timestep
from rlwire.glue.loop.copy_planning import count_copy_sessions
from rlwire.glue.loop.sharding import ShardedEnvironment
from rlwire.glue.options import OptionTexts
from rlwire.glue.validation.sessions import CheckedEnvironment


def open_copies(
    factory: EnvironmentFactory,
    options: OptionTexts,
    seeds: Sequence[int],
    dynamics_seeds: Sequence[int],
) -> Environment:
    """Open a validated session with one copy for each of `seeds`."""
    description = factory.describe()
    if count_copy_sessions(len(seeds), description) == 1:
        environment = factory.open(options, seeds, dynamics_seeds)
    else:
        with ExitStack() as stack:
            sessions: list[Environment] = []
            for seed, dynamics_seed in zip(seeds, dynamics_seeds, strict=True):
                open_session = factory.open_separate if sessions else factory.open
                try:
                    session = stack.enter_context(open_session(options, [seed], [dynamics_seed]))
                except UnsupportedError as error:
                    raise OptionError(
                        f"--num-envs {len(seeds)} cannot open another copy of {factory.name}: "
                        f"{format_error(error)}"
                    ) from None
                if description.max_lanes == 1 and not hasattr(session, "start_step"):
                    session = stack.enter_context(_ThreadedEnvironment(session))
                sessions.append(session)
            environment = _Copies(sessions, stack.pop_all(), factory.name)
    if environment.trusted:
        return environment
    return CheckedEnvironment(environment, len(seeds), factory, "")


class _Copies(ShardedEnvironment):
    """One session for each copy, all of which `stack` closes."""

    def __init__(self, sessions: Sequence[Environment], stack: ExitStack, name: str) -> None:
        super().__init__(sessions, [1] * len(sessions))
        self._stack = stack
        spaces = [(each.task.observation_space, each.task.action_space) for each in sessions]
        if any(pair != spaces[0] for pair in spaces):
            self.close()
            raise OptionError(f"the copies of {name} have different spaces, expected equal ones.")

    @override
    def close(self) -> None:
        self._stack.close()


class _ThreadedEnvironment(ForwardingEnvironment):
    """Steps an external program's session in a thread, so that the waits for copies overlap."""

    def __init__(self, inner: Environment) -> None:
        self._inner = inner
        self._copy_attributes(inner)
        self.trusted = inner.trusted
        self._executor = ThreadPoolExecutor(1, "rlwire-copy")

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        return self._inner.step(lanes, reset, actions)

    def start_step(self, lanes: Ints, reset: Bytes, actions: Batch) -> None:
        self._future = self._executor.submit(self._inner.step, lanes, reset, actions)

    def finish_step(self, lane_count: int) -> Timestep:
        return self._future.result()

    @override
    def close(self) -> None:
        self._executor.shutdown()  # The inner session must not be closed during a step.

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        return getattr(self._inner, method_name)(*arguments.values())
