"""Opens sessions of a registered Gymnasium id, or of a user's class or function."""

from collections.abc import Sequence
from functools import partial
from typing import Any, override

from rlwire.envs.gymnasium import registered_games
from rlwire.envs.gymnasium.description import EnvConstructor
from rlwire.envs.gymnasium.registered import find_registered
from rlwire.envs.gymnasium.session import GymEnvironment
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Environment, EnvironmentFactory
from rlwire.glue.options import OptionTexts
from rlwire.glue.server.separate_sessions import SeparateSessionOpener
from rlwire.glue.user_code.base import UserFactory
from rlwire.glue.user_code.batched import (
    BatchedConstructor,
    BatchedEnvironment,
    make_batched_constructor,
)
from rlwire.glue.user_code.resolution import find_code

_BATCHED_ARGUMENTS = ("seeds", "dynamics_seeds", "exploring_starts")


class GymEnvironmentFactory(UserFactory, EnvironmentFactory):
    """Opens sessions of an environment written in Python.

    Args:
        spec: `gym:ID`, `gym:module:ID`, `pettingzoo:NAME`, `file.py:Name` or `module:Name`.
        code: The class or function itself. If it is given, `spec` only names it.
        served: Whether the sessions' requests come from a client of a server.
    """

    def __init__(self, spec: str, code: Any = None, served: bool = False) -> None:
        if code is None and spec.startswith("gym:"):
            super().__init__(*find_registered(spec), served)
        elif code is None and spec.startswith(registered_games.PREFIX):
            super().__init__(*registered_games.find_registered_game(spec), served)
        else:
            user_code = find_code(spec, code)
            batched = make_batched_constructor(user_code, Environment, _BATCHED_ARGUMENTS)
            constructor = batched or EnvConstructor(
                user_code.target, user_code.name, offer=("seed",)
            )
            super().__init__(user_code, constructor, served)
        self._separate_opener = None
        if self.constructor.isolated:
            create_factory = partial(GymEnvironmentFactory, spec, code, served)
            self._separate_opener = SeparateSessionOpener(self, create_factory, code or spec)

    @override
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> Environment:
        if not isinstance(self.constructor, BatchedConstructor):
            environment = GymEnvironment(self, options, seeds, dynamics_seeds)
            # The capabilities of a function's result are known only once it has been called.
            self._capabilities |= environment.capabilities
            return environment
        if exploring_starts and "exploring_starts" not in self.constructor.supplied:
            raise OptionError(f"{self.name} must take the argument exploring_starts to offer them.")
        return BatchedEnvironment(
            self.constructor,
            options,
            seeds=seeds,
            dynamics_seeds=dynamics_seeds or seeds,
            exploring_starts=exploring_starts,
        )

    @override
    def open_separate(
        self, options: OptionTexts, seeds: Sequence[int], dynamics_seeds: Sequence[int]
    ) -> Environment:
        if not self._separate_opener:
            return self.open(options, seeds, dynamics_seeds)
        return self._separate_opener.open_session(options, seeds, dynamics_seeds)

    @override
    def close(self) -> None:
        if self._separate_opener:
            self._separate_opener.close()
