"""A session with one Gymnasium environment in each lane."""

import array
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import gymnasium
import numpy as np
from gymnasium.wrappers import PassiveEnvChecker

from rlwire.envs.gymnasium.adapters import adapt_to_gymnasium, convert_space, iterate_layers
from rlwire.envs.gymnasium.description import SPACES, build_task, detect_capabilities
from rlwire.envs.gymnasium.games import GameAdapter
from rlwire.envs.gymnasium.layer_state import get_layer_state, set_layer_state
from rlwire.envs.gymnasium.normalization import Normalization
from rlwire.glue import limits
from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.errors import OptionError, ProtocolError, UnsupportedError
from rlwire.glue.interfaces import (
    ALSO_TRUNCATED,
    Capability,
    Environment,
    SnapshotSupport,
    Timestep,
)
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import FIRST, MASK_KEY, MID, TERMINATED, TRUNCATED
from rlwire.glue.turns import Actions, GameCommand, Turn
from rlwire.glue.user_code import pickling
from rlwire.glue.user_code.base import SNAPSHOT_METHODS, UserFactory, UserSession
from rlwire.glue.user_code.global_rngs import GlobalRngs
from rlwire.glue.user_code.loading import wrap_user_error
from rlwire.glue.user_code.values import (
    BatchWriter,
    copy_space_with_rng,
    copy_value,
    make_batch_reader,
)
from rlwire.glue.validation.checks import ValueCheck
from rlwire.glue.validation.masks import attach_masks


class GymEnvironment(UserSession, Environment):
    """A lane's first episode starts with `reset(seed=seed)`, and the later ones with `reset()`."""

    has_info = True
    can_reseed = True
    trusted = True  # `step` validates each result.
    _pickle_support = SnapshotSupport.BETWEEN_EPISODES

    def __init__(
        self,
        factory: UserFactory,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int] = (),
    ) -> None:
        lane_count = len(seeds)
        self._reset_seeds = dict(enumerate(seeds))  # By lane, until its next reset.
        self._dynamics_seeds = dynamics_seeds or seeds
        self._reset_options: dict[int, Mapping[str, Any]] = {}
        self._space_rngs: list[list[np.random.Generator]] = []
        super().__init__(factory, options, seeds)
        self._read_actions = make_batch_reader(self.task.actions)
        self._writer = BatchWriter(self.task.observations, lane_count, "observation", self._name)
        # Writing a scalar to these is faster than to a NumPy array.
        self._step_types = bytearray(lane_count)
        self._rewards = array.array("d", [0.0] * lane_count)
        self._resize_timestep(lane_count)
        self._copy_info = dict if lane_count == 1 else copy_value  # Lanes may share an array.
        self._check_observations = ValueCheck(self.task.observations, "observation", self._name)
        self._normalizations = [Normalization(iterate_layers(env)) for env in self._instances]
        self.has_normalization = bool(self._normalizations[0])
        env = self._instances[0]
        has_message = callable(self._find_method(0, "message"))
        self.capabilities = detect_capabilities(env, env.render_mode, has_message)

    @override
    def _add_lane(self, seed: int) -> None:
        constructor = self._factory.constructor
        dynamics_seed = self._dynamics_seeds[len(self._instances)]
        supplies = {"seed": lambda: seed % 2**32, "dynamics_seed": lambda: dynamics_seed}
        with self._enter_user_code():
            env = adapt_to_gymnasium(constructor.make(self._user_options, supplies), self._name)
        base_env = _get_base_environment(env)
        if self._instances and base_env is _get_base_environment(self._instances[0]):
            raise OptionError(
                f"{self._name} must make a new environment each time: each run needs one."
            )
        self._instances.append(env)
        self._cleanups.callback(env.close)
        if len(self._instances) == 1:
            self.task = build_task(env, self._name, constructor.stationary)
            lane_count = len(self._reset_seeds)
            size = lane_count * self.task.observations.lane_bytes
            purpose = f"the observations of {lane_count:,} lanes"
            limits.check_memory(size, purpose, "Use fewer lanes.")
        elif self.task.is_game:
            raise OptionError(f"a session of the game {self._name} holds 1 run, not several.")
        elif any(convert_space(getattr(env, name)) != getattr(self.task, name) for name in SPACES):
            raise OptionError(f"{self._name} has other spaces each time that it is made.")
        # These seeds are for code that ignores the seed of `reset`, or that samples its spaces.
        _seed_np_random(env, seed)
        self._space_rngs.append([np.random.default_rng([seed, 1 + index]) for index in range(2)])
        for name, rng in zip(SPACES, self._space_rngs[-1], strict=True):
            if isinstance(space := inspect.getattr_static(base_env, name, None), gymnasium.Space):
                setattr(base_env, name, copy_space_with_rng(space, rng))

    def _resize_timestep(self, lane_count: int) -> None:
        self._infos: list[dict[str, Any]] = [{}] * lane_count
        step_types = np.frombuffer(self._step_types, np.uint8, lane_count)
        rewards = np.frombuffer(self._rewards, np.float64, lane_count)
        self._timestep = Timestep(
            step_types, rewards, self._writer.get_rows(lane_count), self._infos
        )

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        if not self._global_rngs.ready:
            self._global_rngs.swap_in()
        reset_flags = reset.tobytes()
        lane_actions = self._read_actions(actions)
        if len(reset_flags) != len(self._infos):
            self._resize_timestep(len(reset_flags))
        has_masks = self.task.mask_leaf is not None
        index = 0
        try:
            for lane in lanes.tolist():
                if reset_flags[index]:
                    observation, info = self._reset_lane(lane)
                    step_type = FIRST
                    reward = 0.0
                else:
                    result = self._instances[lane].step(lane_actions[index])
                    try:
                        observation, reward, terminated, truncated, info = result
                    except TypeError, ValueError:
                        expected = "observation, reward, terminated, truncated, info"
                        raise self._create_result_error("step", result, expected) from None
                    # The difference is NaN, which is true, for NaN and for infinity.
                    if type(reward) not in (float, int) or reward - reward:
                        reward = self._convert_reward(reward, lane)
                    step_type = TERMINATED if terminated else TRUNCATED if truncated else MID
                    if terminated and truncated:
                        info = {**(info or {}), ALSO_TRUNCATED: True}
                self._step_types[index] = step_type
                self._rewards[index] = reward
                self._writer.write_value(index, lane, observation)
                self._infos[index] = self._copy_info(info) if info else {}
                if info and MASK_KEY in info:
                    has_masks = True
                index += 1
        except (Exception, SystemExit) as error:
            raise wrap_user_error(error, self._name)  # noqa: B904
        if not self._writer.validates_values:
            self._check_observations(lanes, self._timestep.observations, reset)
        if has_masks:
            return attach_masks(self.task, lanes, self._timestep, self._name)
        return self._timestep

    def _convert_reward(self, reward: Any, lane: int) -> float:
        try:
            number = float(reward.item() if hasattr(reward, "item") else reward)
        except TypeError, ValueError, RuntimeError:
            number = math.nan
        if not math.isfinite(number):
            raise ProtocolError(
                f"{self._name} gave the reward {reward!s:.80} in lane {lane}, "
                "but a reward must be a finite number."
            )
        return number

    @override
    def step_players(self, command: GameCommand, actions: Actions) -> Sequence[Turn]:
        if not self.task.is_game:
            return super().step_players(command, actions)
        if not self._global_rngs.ready:
            self._global_rngs.swap_in()
        game: GameAdapter = self._instances[0]
        try:
            if command == GameCommand.ACT:
                return game.step_players(actions)
            if command == GameCommand.TRUNCATE:
                return game.truncate_players()
            return self._call_reset(0, game.reset_players)
        except (Exception, SystemExit) as error:
            raise wrap_user_error(error, self._name)  # noqa: B904

    def _reset_lane(self, lane: int) -> tuple[Any, Any]:
        result = self._call_reset(lane, self._instances[lane].reset)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._create_result_error("reset", result, "observation, info")
        return result

    def _call_reset[Result](self, lane: int, reset: Callable[..., Result]) -> Result:
        seed = self._reset_seeds.pop(lane, None)
        keywords = {"options": self._reset_options.pop(lane)} if lane in self._reset_options else {}
        try:
            return reset(seed=seed, **keywords)
        except ValueError, OverflowError, TypeError:
            if seed is None or seed < 2**32:
                raise
            # The checker must see a complete reset before a step.
            for layer in iterate_layers(self._instances[lane]):
                if isinstance(layer, PassiveEnvChecker):
                    layer.checked_reset = False
            return reset(seed=seed % 2**32, **keywords)  # Legacy generators take 32 bits.

    def _create_result_error(self, method: str, result: object, expected: str) -> ProtocolError:
        return ProtocolError(
            f"{self._name}.{method} returned {result!r:.120}, but must return ({expected})."
        )

    @override
    def set_reset_options(self, lane: int, options: Mapping[str, Any]) -> None:
        self._reset_options[lane] = dict(options)

    @override
    def reseed(self, lane: int, seed: int) -> None:
        self._reset_seeds[lane] = seed
        if self._seeds_globals and self._owns_process_state:
            self._global_rngs.close()
            self._global_rngs = GlobalRngs(seed)
            self._variables.seed(seed)
        layers = iterate_layers(self._instances[lane])
        values = [value for layer in layers for value in getattr(layer, "__dict__", {}).values()]
        named = self._get_all_named_objects(lane)
        generators = pickling.find_generators([*self._space_rngs[lane], *values], named)
        # The offset keeps these streams distinct from those of the module variables.
        pickling.seed_generators(generators, seed + limits.MAX_SEED + 1)

    @override
    def get_normalization(self, lane: int) -> bytes:
        return self._normalizations[lane].get_statistics()

    @override
    def set_normalization(self, lane: int, statistics: bytes, frozen: bool) -> None:
        self._normalizations[lane].set_statistics(statistics, frozen)

    @override
    def frame(self, lane: int) -> Bytes:
        if Capability.FRAME not in self.capabilities:
            raise UnsupportedError(f"{self._name} needs render_mode=rgb_array to render frames.")
        if lane in self._reset_seeds:
            raise ProtocolError(f"lane {lane} has nothing to draw until it is reset.")
        env = self._instances[lane]
        with self._enter_user_code():
            # Some environments step more slowly with a render mode, so it is set on first use.
            if env.unwrapped.render_mode is None:
                env.unwrapped.render_mode = "rgb_array"
            pixels = np.array(env.render())
        if pixels.dtype.kind == "f" and ((pixels >= 0) & (pixels <= 1)).all():  # As in MinAtar.
            pixels = np.round(255 * pixels).astype(np.uint8)
        if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.dtype != np.uint8:
            raise ProtocolError(
                f"{self._name}.render returned {pixels.dtype} of shape {pixels.shape}, but a "
                "frame is uint8 of shape (height, width, 3). If its constructor needs the render "
                "mode, set the option render_mode=rgb_array."
            )
        return pixels

    @override
    def _find_method(self, lane: int, name: str) -> Any:
        if self.task.stationary and name in SNAPSHOT_METHODS:
            return lambda *_: b""  # `_get_lane_state` has the complete state.
        methods = (getattr(layer, name, None) for layer in iterate_layers(self._instances[lane]))
        return next(filter(callable, methods), None)

    @override
    def _get_lane_state(self, lane: int) -> Any:
        return {
            "reset_seed": self._reset_seeds.get(lane),
            "np_random": _get_rng_state(self._instances[lane].unwrapped.np_random),
            "space_rngs": [rng.bit_generator.state for rng in self._space_rngs[lane]],
        }

    @override
    def _set_lane_state(self, lane: int, state: Any) -> None:
        self._reset_seeds.pop(lane, None)
        if state["reset_seed"] is not None:
            self._reset_seeds[lane] = int(state["reset_seed"])
        _set_rng_state(self._instances[lane].unwrapped.np_random, state["np_random"])
        for rng, rng_state in zip(self._space_rngs[lane], state["space_rngs"], strict=True):
            rng.bit_generator.state = rng_state

    @override
    def _get_named_objects(self, lane: int) -> dict[str, Any]:
        objects = [*self._space_rngs[lane], *iterate_layers(self._instances[lane])]
        return {f"environment {index}": value for index, value in enumerate(objects)}

    @override
    def _get_object_states(self, lane: int) -> list[Any]:
        return [get_layer_state(layer) for layer in self._find_pickled_layers(lane)]

    @override
    def _set_object_states(self, lane: int, states: list[Any]) -> None:
        for layer, state in zip(self._find_pickled_layers(lane), states, strict=True):
            set_layer_state(layer, state)

    def _find_pickled_layers(self, lane: int) -> list[Any]:
        """Return the layers around the outermost one that has `get_snapshot`, or else all."""
        if self.task.stationary:
            return []
        layers = iterate_layers(self._instances[lane])
        if not self._has_snapshot_methods:
            return list(layers)
        return list(itertools.takewhile(lambda layer: not hasattr(layer, "get_snapshot"), layers))


def _get_base_environment(env: Any) -> Any:
    *_, base_env = iterate_layers(env)
    return base_env


def _seed_np_random(env: Any, seed: int) -> None:
    """Seed `np_random`, and keep its type if the environment has set a `RandomState`."""
    rng: Any = np.random.default_rng(seed)
    for layer in env.unwrapped, _get_base_environment(env):
        if not isinstance(layer, gymnasium.Env):
            continue
        if isinstance(legacy_rng := getattr(layer, "_np_random", None), np.random.RandomState):
            legacy_rng.seed(seed % 2**32)
        else:
            layer.np_random = rng


def _get_rng_state(rng: Any) -> Any:
    """Return the state of `np_random` in JSON-serializable types, or None for another type."""
    if isinstance(rng, np.random.RandomState):
        state: Any = rng.get_state()
        name, words, *remaining = state
        return [name, words.tolist(), *remaining]
    bit_generator = getattr(rng, "bit_generator", None)
    return bit_generator.state if isinstance(bit_generator, np.random.PCG64) else None


def _set_rng_state(rng: Any, state: Any) -> None:
    if isinstance(rng, np.random.RandomState) and isinstance(state, list):
        _, words, position, *_ = state
        if not 0 <= position <= len(words):  # NumPy would read out of bounds.
            raise ValueError(f"np_random has position {position}, expected 0 to {len(words)}")
        rng.set_state(tuple(state))
    elif isinstance(getattr(rng, "bit_generator", None), np.random.PCG64) and state:
        rng.bit_generator.state = state
