"""Open sessions of the built-in agents and environments, and step them directly."""

import numpy as np

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.glue.interfaces import Timestep
from rlwire.glue.options import format_options
from rlwire.glue.task import TERMINATED

FIRST_LANE = np.zeros(1, np.int32)


def open_agent(name, task, /, seeds=(0,), **options):
    return BuiltinAgentFactory(name).open(format_options(options), seeds, task)


def open_environment(name, /, seeds=(0,), dynamics_seeds=None, exploring_starts=False, **options):
    factory = BuiltinEnvironmentFactory(name)
    return factory.open(format_options(options), seeds, dynamics_seeds or seeds, exploring_starts)


def send_timestep(agent, step_type, reward, observation, mask=None, lane=0):
    """Send one lane's timestep to `agent`, and return its `Decision`."""
    timestep = Timestep(
        np.uint8([step_type]),
        np.float64([reward]),
        agent.task.observations.stack([observation], "observation"),
        masks=None if mask is None else np.uint8([mask]),
    )
    return agent.step(np.int32([lane]), timestep)


def step_agent(agent, step_type, reward, observation, mask=None, lane=0):
    """Send one lane's timestep to `agent`, and return its Discrete action."""
    (actions,) = send_timestep(agent, step_type, reward, observation, mask, lane).actions
    return int(actions[0])


def get_table_values(agent):
    """Return the values of every state of a Discrete observation space, in lane 0."""
    states = np.arange(agent.task.observation_space.n, dtype=np.int32)
    return agent.values(0, (states,))


def get_metric_values(results, name, step=None):
    rows = results.metrics[results.metrics["name"] == name]
    return rows["value"] if step is None else rows["value"][rows["step"] == step]


class SessionPair:
    """A built-in agent and a built-in environment, with a minimal loop between them."""

    def __init__(self, agent_name, agent_options, env_name, env_options, seeds=(0,)):
        self.environment = open_environment(env_name, seeds, **env_options)
        self.agent = open_agent(agent_name, self.environment.task, seeds, **agent_options)
        self.lanes = np.arange(len(seeds), dtype=np.int32)
        self.reset = np.ones(len(seeds), np.uint8)
        self.actions = np.zeros(len(seeds), np.int32)

    def run_steps(self, step_count):
        for _ in range(step_count):
            timestep = self.environment.step(self.lanes, self.reset, (self.actions,))
            self.actions = self.agent.step(self.lanes, timestep).actions[0].copy()
            self.reset = (timestep.step_types >= TERMINATED).astype(np.uint8)
