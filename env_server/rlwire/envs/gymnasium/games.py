"""Adapts PettingZoo's turn-based and parallel environments to `Environment.step_players`.

Nothing here imports PettingZoo, so a plain class with the same interface works too.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, override

import gymnasium

from rlwire.glue.arrays import concatenate
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.task import MID, TERMINATED, TRUNCATED, Task
from rlwire.glue.turns import Actions, Turn, check_player_name, create_game_task
from rlwire.glue.user_code.values import BatchWriter, copy_value, make_batch_reader

_INNER_ATTRIBUTES = ("env", "aec_env")  # Where PettingZoo's wrappers keep what they wrap.


class _Player:
    """The name and the task of the PettingZoo agent `key`."""

    def __init__(self, key: Hashable, name: str, task: Task, game_name: str) -> None:
        self.key = key
        self.name = name
        self.task = task
        self.read_actions = make_batch_reader(task.actions)
        if isinstance(space := task.action_space, gymnasium.spaces.Discrete):
            # The type that `sample` returns. PettingZoo's wrappers check an int more slowly.
            self.read_actions = lambda batch: [space.start + batch[0].item()]
        sender = f"{game_name}, for the player {name},"
        self.writer = BatchWriter(task.observations, 1, "observation", sender)
        self.observation = self.writer.get_rows(1)


class GameAdapter(gymnasium.Env[Any, Any], ABC):
    """A game in the form of a Gymnasium environment, for its seeding, snapshots and frames.

    Args:
        env: The PettingZoo environment.
        name: Its name in error messages.
    """

    def __init__(self, env: Any, name: str) -> None:
        self.env = env
        self.observation_space = self.action_space = gymnasium.spaces.Discrete(1)  # Unused.
        self.metadata = dict(getattr(env, "metadata", {}))
        self._name = name
        self._discount = 1.0
        self._base_env = [*self.iterate_game_layers()][-1]
        self._declared_keys = list(getattr(env, "possible_agents", ()))
        self._players_by_key: dict[Hashable, _Player] = {}
        self._players_by_name: dict[str, _Player] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Return no state: between episodes, all of it is in the game's own layers."""
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pass

    @property
    @override
    def np_random(self) -> Any:
        """The game's generator, which most games replace in a seeded `reset`."""
        return getattr(self._base_env, "np_random", None)

    @np_random.setter
    def np_random(self, rng: Any) -> None:
        if type(self.np_random) is type(rng):
            self._base_env.np_random = rng

    @property
    def render_mode(self) -> str | None:
        """The game's render mode."""
        return getattr(self._base_env, "render_mode", None)

    @render_mode.setter
    def render_mode(self, render_mode: str | None) -> None:
        self._base_env.render_mode = render_mode

    def iterate_game_layers(self) -> Iterator[Any]:
        """Yield the game's wrappers from the outermost inward, and then the game."""
        layer = self.env
        while layer is not None:
            yield layer
            inner_layers = (getattr(layer, "__dict__", {}).get(name) for name in _INNER_ATTRIBUTES)
            layer = next(filter(is_game, inner_layers), None)

    def create_task(self, discount: float, stationary: bool) -> Task:
        """Return the game's task. A game without `possible_agents` declares no players."""
        self._discount = discount
        players = map(self._get_player, self._declared_keys)
        tasks = {player.name: player.task for player in players}
        return create_game_task(tasks, self._name, discount=discount, stationary=stationary)

    def reset_players(self, *, seed: int | None, **keywords: Any) -> list[Turn]:
        """Start an episode, and return the first turns."""
        if not self._declared_keys:  # A name may have other spaces in each episode.
            self._players_by_key.clear()
            self._players_by_name.clear()
        return self._reset_game(seed, keywords)

    @abstractmethod
    def step_players(self, actions: Actions) -> list[Turn]:
        """Apply the `actions` of the players that must act, and return the next turns."""

    @abstractmethod
    def truncate_players(self) -> list[Turn]:
        """Return a final turn for each live player that the latest turns omit."""

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        raise OptionError(f"{self._name} is a game, which needs an agent for each player.")

    @override
    def step(self, action: Any) -> Any:
        return self.reset()

    @override
    def render(self) -> Any:
        return self.env.render()

    @override
    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    @abstractmethod
    def _reset_game(self, seed: int | None, keywords: Mapping[str, Any]) -> list[Turn]:
        """Reset the PettingZoo environment, and return the first turns."""

    def _get_player(self, key: Hashable) -> _Player:
        if player := self._players_by_key.get(key):
            return player
        name = _format_player_name(key)
        check_player_name(name, self._name)
        if other := self._players_by_name.get(name):
            raise OptionError(
                f"{self._name} has the agents {other.key!r:.80} and {key!r:.80}, which would both "
                f"be named {name}."
            )
        game_spaces = self.env.observation_space(key), self.env.action_space(key)
        if not all(isinstance(space, gymnasium.Space) for space in game_spaces):
            raise OptionError(
                f"{self._name} has the spaces {game_spaces!r:.200} for {name}, expected two of "
                "type gymnasium.Space."
            )
        task = Task(*game_spaces, self._discount)
        player = _Player(key, name, task, self._name)
        self._players_by_key[key] = self._players_by_name[name] = player
        return player

    def _create_turn(
        self, key: Hashable, step_type: int, reward: Any, observation: Any, info: Any
    ) -> Turn:
        player = self._get_player(key)
        player.writer.write_value(0, 0, observation)
        batch = player.observation
        if step_type != MID:  # The player may rejoin in the same step.
            batch = concatenate([batch])
        try:
            number = float(reward.item() if hasattr(reward, "item") else reward)
        except TypeError, ValueError, RuntimeError:
            raise ProtocolError(
                f"{self._name} gave {player.name} the reward {reward!r:.80}, expected a number."
            ) from None
        info = copy_value(info) if info else {}
        return Turn(player.name, player.task, step_type, number, batch, info)

    def _convert_actions(self, actions: Actions) -> dict[Hashable, Any]:
        game_actions = {}
        for name, batch in actions.items():
            player = self._players_by_name[name]
            (game_actions[player.key],) = player.read_actions(batch)
        return game_actions


class TurnBasedAdapter(GameAdapter):
    """Adapts an `AECEnv`. A step is one player's action, and the final steps that follow it."""

    @override
    def step_players(self, actions: Actions) -> list[Turn]:
        (action,) = self._convert_actions(actions).values()
        self.env.step(action)
        return self._collect_turns()

    @override
    def truncate_players(self) -> list[Turn]:
        env = self.env
        return [
            self._create_turn(
                key,
                TERMINATED if env.terminations[key] else TRUNCATED,
                env._cumulative_rewards[key],
                env.observe(key),
                env.infos[key],
            )
            for key in env.agents
            if key != env.agent_selection
        ]

    @override
    def _reset_game(self, seed: int | None, keywords: Mapping[str, Any]) -> list[Turn]:
        self.env.reset(seed=seed, **keywords)
        return self._collect_turns()

    def _collect_turns(self) -> list[Turn]:
        """Step each finished player that is selected, until a player must act or none is left."""
        env = self.env
        turns = []
        finished_keys = set()
        while env.agents:
            key = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            step_type = _get_step_type(terminated, truncated)
            turns.append(self._create_turn(key, step_type, reward, observation, info))
            if step_type == MID:
                break
            if key in finished_keys:
                raise ProtocolError(
                    f"{self._name} selected the finished agent {key!r:.80} twice. Its step must "
                    "remove a finished agent, for example with self._was_dead_step(action)."
                )
            finished_keys.add(key)
            env.step(None)
        return turns


class ParallelAdapter(GameAdapter):
    """Adapts a `ParallelEnv`. A step is one action of every live player."""

    @override
    def step_players(self, actions: Actions) -> list[Turn]:
        game_actions = self._convert_actions(actions)
        acted_keys = list(game_actions)
        result = self.env.step(game_actions)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            expected = "observations, rewards, terminations, truncations, infos"
            raise self._create_result_error("step", result, expected)
        observations, rewards, terminations, truncations, infos = result
        live_keys = dict.fromkeys(self.env.agents)
        turns = []
        for key in dict.fromkeys([*acted_keys, *live_keys]):
            step_type = _get_step_type(terminations.get(key), truncations.get(key))
            if step_type == MID and key not in live_keys:
                raise ProtocolError(
                    f"{self._name} removed {key!r:.80} from its agents, but did not terminate or "
                    "truncate it."
                )
            observation = self._get_observation(observations, key)
            turns.append(
                self._create_turn(key, step_type, rewards.get(key, 0), observation, infos.get(key))
            )
        return turns

    @override
    def truncate_players(self) -> list[Turn]:
        return []

    @override
    def _reset_game(self, seed: int | None, keywords: Mapping[str, Any]) -> list[Turn]:
        match result := self.env.reset(seed=seed, **keywords):
            case Mapping() as observations, Mapping() as infos:
                return [
                    self._create_turn(
                        key, MID, 0, self._get_observation(observations, key), infos.get(key)
                    )
                    for key in self.env.agents
                ]
        raise self._create_result_error("reset", result, "observations, infos")

    def _get_observation(self, observations: Mapping[Any, Any], key: Hashable) -> Any:
        if key not in observations:
            raise ProtocolError(
                f"{self._name} gave no observation for {key!r:.80}. Each agent needs one at "
                "every step, including its last."
            )
        return observations[key]

    def _create_result_error(self, method: str, result: object, expected: str) -> ProtocolError:
        return ProtocolError(
            f"{self._name}.{method} returned {result!r:.120}, but must return ({expected})."
        )


def is_game(instance: object) -> bool:
    """Return whether `instance` has PettingZoo's interface, whose spaces are methods."""
    return not isinstance(instance, gymnasium.Env) and all(
        callable(getattr(type(instance), name, None))
        for name in ("observation_space", "action_space", "reset", "step")
    )


def adapt_game(instance: Any, name: str) -> GameAdapter:
    """Return the adapter for a PettingZoo environment. `name` is its constructor's."""
    adapter_type = TurnBasedAdapter if hasattr(type(instance), "last") else ParallelAdapter
    return adapter_type(instance, name)


def _get_step_type(terminated: object, truncated: object) -> int:
    return TERMINATED if terminated else TRUNCATED if truncated else MID


def _format_player_name(key: Hashable) -> str:
    """Return a name for an agent's id, which may be any hashable value, such as a tuple."""
    text = "_".join(map(str, key)) if isinstance(key, tuple) else str(key)
    return re.sub(r"^-|[^\w-]", "_", text)
