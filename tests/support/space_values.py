"""Components that exchange random values of any space. Servers load this file by its path."""

import gymnasium
import numpy as np
from gymnasium import spaces

CHARSET = "a \0é漢🙂"


def get_component_spec(name):
    """Return the spec of a class in this file."""
    return f"{__file__}:{name}"


def build_space(space_spec):
    """Build a space from nested lists whose first element is the space's kind."""
    match space_spec:
        case "box", dtype, shape:
            return spaces.Box(*_get_dtype_range(np.dtype(dtype)), tuple(shape), np.dtype(dtype))
        case "discrete", count, start:
            return spaces.Discrete(count, start=start)
        case "multi_discrete", counts, start:
            return spaces.MultiDiscrete(counts, start=np.full(np.shape(counts), start))
        case "multi_binary", shape:
            return spaces.MultiBinary(shape)
        case "text", max_length:
            return spaces.Text(max_length, min_length=0, charset=CHARSET)
        case "tuple", children:
            return spaces.Tuple([build_space(child) for child in children])
        case "dict", children:
            return spaces.Dict([(key, build_space(child)) for key, child in children])
    raise ValueError(f"unknown space_spec {space_spec!r}")


def _get_dtype_range(dtype):
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def sample_value(space, rng):
    """Like `space.sample`, but a Box's value has random bits, to expose any loss of precision."""
    if isinstance(space, spaces.Dict):
        return {key: sample_value(child, rng) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample_value(child, rng) for child in space.spaces)
    if isinstance(space, spaces.Text):
        characters = sorted(space.character_set)
        indices = rng.integers(len(characters), size=rng.integers(space.max_length + 1))
        return "".join(characters[index] for index in indices)
    if isinstance(space, spaces.Box) and space.dtype != bool:
        values = np.frombuffer(rng.bytes(space.low.nbytes), space.dtype).reshape(space.shape)
        return np.where(np.isfinite(values), values, np.zeros_like(values))
    space.seed(int(rng.integers(2**31)))
    return np.asarray(space.sample()) if isinstance(space, spaces.Box) else space.sample()


def format_exact_value(value):
    """Return a string that differs whenever the type, the shape or a single bit differs."""
    if isinstance(value, dict):
        entries = (f"{key!r}: {format_exact_value(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(format_exact_value, value)) + ")"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape} {value.tobytes().hex()}"
    return ascii(value if isinstance(value, str) else int(value))


class AnySpaceEnv(gymnasium.Env):
    """Returns random observations. The messages "action" and "observation" query the latest."""

    shareable = True  # A process for each of Hypothesis's examples would test nothing more.

    def __init__(self, space_spec):
        self.observation_space = build_space(space_spec)
        self.action_space = build_space(space_spec)

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        observation, *_ = self.step(None)
        return observation, {}

    def step(self, action):
        self.action = action
        self.observation = sample_value(self.observation_space, self.rng)
        return self.observation, 0.0, False, False, {}

    def message(self, text):
        return format_exact_value(getattr(self, text))


class EchoAgent:
    """Returns each observation as its action. Any message queries the latest observation."""

    shareable = True

    def start(self, observation):
        self.observation = observation
        return observation

    def step(self, reward, observation):
        return self.start(observation)

    def end(self, reward):
        pass

    def message(self, text):
        return format_exact_value(self.observation)
