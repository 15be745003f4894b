"""The session policy of `rlwire env`."""

from collections.abc import Sequence
from typing import override

from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Environment, EnvironmentFactory
from rlwire.glue.options import OptionTexts
from rlwire.glue.protocol.handlers import EnvironmentHandler
from rlwire.glue.server.policy import ServerPolicy


class EnvironmentServerPolicy(ServerPolicy[EnvironmentFactory], EnvironmentFactory):
    """Opens the sessions of a served environment."""

    handler_type = EnvironmentHandler

    @override
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> Environment:
        options = self.resolve_options(options, seeds)
        dynamics_seeds = _resolve_dynamics_seeds(seeds, dynamics_seeds)
        session = self.factory.open(options, seeds, dynamics_seeds, exploring_starts)
        return self.register_session(session, len(seeds))

    @override
    def open_separate(
        self, options: OptionTexts, seeds: Sequence[int], dynamics_seeds: Sequence[int]
    ) -> Environment:
        options = self.resolve_options(options, seeds)
        dynamics_seeds = _resolve_dynamics_seeds(seeds, dynamics_seeds)
        session = self.factory.open_separate(options, seeds, dynamics_seeds)
        return self.register_session(session, len(seeds))


def _resolve_dynamics_seeds(seeds: Sequence[int], dynamics_seeds: Sequence[int]) -> Sequence[int]:
    if len(dynamics_seeds) not in (0, len(seeds)):
        raise ProtocolError(
            f"{len(seeds)} lanes need as many dynamics seeds, not {len(dynamics_seeds)}."
        )
    return dynamics_seeds or seeds
