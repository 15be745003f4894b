"""One `act` of a saved built-in agent, against a 50 µs limit and against onnxruntime."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnxruntime
from timing import Case, measure_call_rate

from rlwire.agents.export.policy import build_policy_model
from rlwire.agents.frozen.agent import FrozenAgent
from rlwire.experiment import run

CALLS_PER_BATCH = 100
MAX_ACT_SECONDS = 50e-6
CONFIGURATIONS = [
    *(("sarsa", "mountain-car", basis) for basis in ("fourier", "rbf", "tiles", "pvf")),
    ("sarsa", "room", "tabular"),
    *((learner, "acrobot", None) for learner in ("sarsa", "fitted-q", "ibp-v")),
]


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    for learner, env, basis in CONFIGURATIONS:
        with tempfile.TemporaryDirectory() as directory:
            results = run(
                learner,
                env,
                agent_options={"basis": basis} if basis else {},
                runs=1,
                steps=500,
                save_agents=True,
                picture=False,
                out=directory,
            )
            agent = results.load_agent()
        observation = agent.observation_space.sample()
        peers = {
            "one call in 50 µs": lambda: 1 / MAX_ACT_SECONDS,
            "onnxruntime": partial(_measure_onnxruntime, agent, observation),
        }
        title = f"act, {learner} with {agent.options['basis']}, {env}"
        yield Case(title, partial(_measure_calls, partial(agent.act, observation)), peers, target=1)


def _measure_calls(call: Callable[[], object]) -> float:
    call()  # The first call may load kernels.
    return measure_call_rate(lambda: [call() for _ in range(CALLS_PER_BATCH)], CALLS_PER_BATCH)


def _measure_onnxruntime(agent: FrozenAgent, observation: object) -> float:
    session = onnxruntime.InferenceSession(build_policy_model(agent.session.learner))
    inputs = {"observation": np.asarray(observation)[None]}
    return _measure_calls(partial(session.run, ["action"], inputs))
