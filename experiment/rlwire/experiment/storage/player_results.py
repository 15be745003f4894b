"""The results of a game as one player saw them, in the form of single-agent results."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import override

import numpy as np

from rlwire.experiment.storage.player_configs import Seating, list_players, select_player_config
from rlwire.experiment.storage.results import Results
from rlwire.experiment.storage.signatures import compute_signature, has_own_signature
from rlwire.experiment.storage.tables import (
    EPISODES,
    EVALUATION,
    METRICS,
    PLAYER_EVALUATION,
    PLAYERS,
    Table,
)
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.loop.games.states import derive_player_seed, split_player_sections


class PlayerTables:
    """The players' tables of `results`, which are read once for all the players."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.players = list(
            dict.fromkeys(player for config in results.configs for player in list_players(config))
        )

    def get_returns(self, player: str, episodes: Array) -> Floats:
        """Return the player's return in each of `episodes`, which are rows of `episodes.csv`."""
        return self._returns[player][self._get_positions(episodes)]

    def _get_positions(self, rows: Array) -> Array:
        """Return each row's index among all episodes. A run in progress may have gained some."""
        indices = self.results.get_run_indices(rows)
        starts = self._run_starts
        return np.where(
            rows["episode"] < np.diff(starts)[indices], starts[indices] + rows["episode"], -1
        )

    @cached_property
    def _run_starts(self) -> Array:
        return np.append(0, np.cumsum(self.results.runs["episodes"]))

    @cached_property
    def _returns(self) -> dict[str, Floats]:
        returns: dict[str, Floats] = defaultdict(lambda: np.zeros(self._run_starts[-1] + 1))
        for chunk in self.results.read_chunks(PLAYERS, ("steps", "outcome")):
            positions = self._get_positions(chunk)
            names, name_indices = np.unique(chunk["player"], return_inverse=True)
            for index, player in enumerate(names.tolist()):
                if player in self.players:
                    mask = name_indices == index
                    returns[player][positions[mask]] = chunk["return"][mask]
        return returns


class PlayerResults(Results):
    """The runs in which `player` took part, with that player's agent, returns and metrics.

    The `steps` and the `outcome` in `episodes` remain those of the whole game, so that curves and
    budgets have the same axis for every player.

    Args:
        tables: The whole results.
        player: A declared player, or None for the configurations that have no such players.

    Attributes:
        seatings: Where the player's agent played, by configuration.
    """

    def __init__(self, tables: PlayerTables, player: str | None) -> None:
        source = tables.results
        if player is not None and player not in tables.players:
            raise OptionError(
                f"{source.folder} has no player {player!r:.80}. "
                f"{format_suggestion(str(player), tables.players)}"
            )
        self.seatings: dict[int, Seating] = {}
        self._tables = tables
        self._source = source
        configs = list(source.configs)
        for config in source.configs:
            if player is not None and player in list_players(config):
                configs[config.config], self.seatings[config.config] = select_player_config(
                    config, player
                )
        self._config_indices = list(self.seatings)
        seeds = source.manifest.seeds
        if player is None:
            self._config_indices = [each.config for each in configs if not list_players(each)]
        else:
            agent_seeds = [derive_player_seed(seed, player) for seed in seeds.agent]
            seeds = seeds.model_copy(update={"agent": agent_seeds})
        manifest = source.manifest.model_copy(update={"configs": configs, "seeds": seeds})
        if has_own_signature(source.manifest):  # It is trusted if the stored one is.
            manifest = manifest.model_copy(update={"signature": compute_signature(manifest)})
        super().__init__(source.folder, manifest, source.partial)
        self.player = player

    @cached_property
    @override
    def runs(self) -> Array:
        return self._select_configs(self._source.runs)

    @override
    def read_chunks(self, table: Table, without: Collection[str] = ()) -> Iterator[Array]:
        player = self.player
        is_evaluation = table is EVALUATION and player is not None
        source_table = PLAYER_EVALUATION if is_evaluation else table
        for source_chunk in self._source.read_chunks(source_table, without):
            chunk = self._select_configs(source_chunk)
            if player is not None:
                chunk = self._convert_chunk(table, chunk, player, without)
            if len(chunk):
                yield chunk

    @override
    def state(self, run: int, config: int = 0) -> bytes:
        state = self._source.state(run, config)
        if self.player is None:
            return state
        if (section := split_player_sections(state).get(self.player)) is None:
            raise OptionError(
                f"{self.folder} has no saved agent for {self.player}, since "
                f"{self.configs[config].agent.label} has no state to save."
            )
        return section

    def _select_configs(self, rows: Array) -> Array:
        selected_rows: Array = rows[np.isin(rows["config"], self._config_indices)]
        return selected_rows

    def _convert_chunk(
        self, table: Table, chunk: Array, player: str, without: Collection[str]
    ) -> Array:
        if table is METRICS:
            names = np.strings.replace(chunk["name"], "evaluation/", "", 1)
            owners = np.strings.partition(names, "/")[0] if len(names) else names
            is_selected: Array = (owners == player) | ~np.isin(owners, self._tables.players)
            return np.compress(is_selected, chunk)
        if table is not EPISODES:
            chunk = chunk[chunk["player"] == player]
        if table not in (EPISODES, EVALUATION):
            return chunk
        columns = [name for name in table.columns if name not in without]
        rows = np.zeros(len(chunk), [(name, table.dtype[name]) for name in columns])
        for name in set(columns).intersection(chunk.dtype.names or ()):
            rows[name] = chunk[name]
        if table is EPISODES and "return" in columns:
            rows["return"] = self._tables.get_returns(player, chunk)
        if "discounted_return" in columns:  # It is stored only for the first player.
            discounts = np.array([each.task.discount if each.task else 1 for each in self.configs])
            rows["discounted_return"] = np.nan
            if "return" in columns:
                is_undiscounted = discounts[rows["config"]] == 1
                rows["discounted_return"][is_undiscounted] = rows["return"][is_undiscounted]
        return rows


def select_player(results: Results, player: str) -> PlayerResults:
    """Return the view of `results` for one player."""
    return PlayerResults(PlayerTables(results), player)


def select_saved_player(results: Results, player: str | None, preferred: str = "") -> Results:
    """Return the results from which to load an agent: for a game, those of one player.

    Args:
        results: The whole results.
        player: The requested player. The default is the only one with a saved agent.
        preferred: The default if several players have one, and it is among them.
    """
    if player is not None:
        return select_player(results, player)
    tables = PlayerTables(results)
    if results.player or not tables.players:
        return results
    saved_players: dict[str, None] = {}
    finished_runs = results.runs[results.runs["outcome"] == "finished"]
    for config, run in dict(finished_runs[["config", "run"]].tolist()).items():
        if results.manifest.settings.save_agents and list_players(results.configs[config]):
            for name in split_player_sections(results.state(run, config)):
                if name in list_players(results.configs[config]):
                    agent = select_player_config(results.configs[config], name)[0].agent
                    if agent.spec != "random":  # Its state holds nothing that it has learned.
                        saved_players[name] = None
    if preferred in saved_players:
        return PlayerResults(tables, preferred)
    if len(saved_players) > 1:
        raise OptionError(
            f"{results.folder} has saved agents for {', '.join(saved_players):.200}. Choose one "
            "with the option player."
        )
    return PlayerResults(tables, next(iter(saved_players or tables.players)))


def split_by_player(results: Results) -> list[PlayerResults]:
    """Return a view for each declared player, and one for any other configurations.

    The list is empty if no configuration has declared players.
    """
    tables = PlayerTables(results)
    views = [PlayerResults(tables, player) for player in tables.players]
    if views and not all(map(list_players, results.configs)):
        views.append(PlayerResults(tables, None))
    return views
