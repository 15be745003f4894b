"""What rebuilds a player's agent: its seed, and its section of a saved state or a snapshot."""

import zlib
from collections.abc import Mapping

from rlwire.glue.errors import OptionError
from rlwire.glue.loop.plan import derive_seeds
from rlwire.glue.loop.snapshots import join_sections, split_sections

_PREFIX = b"rlwire players 1\n"


def derive_player_seed(run_seed: int, player: str) -> int:
    """Return the seed of a player's agent, in a run whose agent seed is `run_seed`."""
    (seed,) = derive_seeds(run_seed, (zlib.crc32(player.encode()),), 1)
    return seed


def join_player_sections(sections: Mapping[str, bytes]) -> bytes:
    """Serialize the section of each player, with its name."""
    parts = [part for player, section in sections.items() for part in (player.encode(), section)]
    return _PREFIX + join_sections(parts)


def split_player_sections(data: bytes) -> dict[str, bytes]:
    """Return the sections of a result of `join_player_sections`.

    Raises:
        OptionError: If `data` is not one.
    """
    parts = split_sections(data.removeprefix(_PREFIX)) if data.startswith(_PREFIX) else None
    if parts is None or len(parts) % 2:
        raise OptionError("it was not saved from a game, or it is damaged.")
    names = [name.decode(errors="replace") for name in parts[::2]]
    return dict(zip(names, parts[1::2], strict=True))
