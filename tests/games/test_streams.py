"""Each player of a game sees an ordinary single-agent stream."""

import importlib
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pettingzoo
import pytest

from rlwire.glue.errors import ProtocolError
from rlwire.glue.loop.events import OUTCOMES, Episodes
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.options import format_options
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED
from support.games import Alternating, RecordingFactory, Staggered, choose_action
from support.plans import execute_run, get_column, get_metric, select_events

RUN = replace(PlannedRun.from_seed(0, 0), folder="files")
EXAMPLES = "test.example_envs.generated_agents"
MAX_PARALLEL_STEPS = 60  # The generated parallel games never end.
# Importing pettingzoo.test uses that API.
IGNORES_OLD_API = pytest.mark.filterwarnings("ignore:The old environment creation API")


def play(game, **settings):
    recorder = RecordingFactory()
    return recorder, execute_run(recorder, game, run=RUN, **settings)


def list_player_rows(events):
    return [
        (row.player, row.steps, row.total_reward, OUTCOMES[row.outcome])
        for event in select_events(events, Episodes)
        for row in event.players
    ]


class PlainLoop:
    """PettingZoo's documented loops. A reward before a player's first turn joins its next one."""

    def __init__(self, env):
        self.env = env
        self.streams = defaultdict(list)
        self.returns = []

    def play_episode(self, seed):
        self.carried_rewards = {}
        self.returns.append(defaultdict(float))
        env = self.env
        if isinstance(env, pettingzoo.AECEnv):
            env.reset(seed=seed)
            for agent in env.agent_iter():
                env.step(self.take_turn(agent, *env.last()))
            return
        observations, infos = env.reset(seed=seed)
        actions = {
            agent: self.take_turn(agent, observations[agent], 0, False, False, infos[agent])
            for agent in env.agents
        }
        for step_count in range(1, MAX_PARALLEL_STEPS + 1):
            if not env.agents:
                break
            results = list(env.step({agent: actions[agent] for agent in env.agents}))
            if step_count == MAX_PARALLEL_STEPS:
                results[3] = dict.fromkeys(results[3], True)
            actions = {
                agent: self.take_turn(agent, *(result[agent] for result in results))
                for agent in results[0]
            }

    def take_turn(self, agent, observation, reward, terminated, truncated, info):
        name = agent if isinstance(agent, str) else "_".join(map(str, agent))
        mask = info.get("action_mask")
        parts = [observation]
        if isinstance(observation, dict):
            mask = observation["action_mask"]
            parts = [observation[key] for key in self.env.observation_space(agent)]
        values = np.concatenate([np.ravel(part) for part in parts]).astype(float)
        step_type = TERMINATED if terminated else TRUNCATED if truncated else MID
        self.returns[-1][name] += reward
        if name in self.carried_rewards:
            reward += self.carried_rewards[name]
            self.carried_rewards[name] = 0
            self.streams[name].append((step_type, reward, values.tolist()))
        elif step_type == MID:
            self.carried_rewards[name] = reward
            self.streams[name].append((FIRST, 0, values.tolist()))
        if step_type != MID:
            return None
        return choose_action(values.tobytes(), self.env.action_space(agent).n, mask)


def create_plain_game(spec, options):
    module_name, _, name = spec.removeprefix("pettingzoo:").partition(":")
    if module_name.startswith("classic"):
        kind = "aec" if "tictactoe" in module_name else "parallel"
        return pettingzoo.make(kind, module_name.replace(".", "/"))
    prefix = "pettingzoo." if module_name.startswith("test.") else ""
    return getattr(importlib.import_module(prefix + module_name), name or "parallel_env")(**options)


@IGNORES_OLD_API
@pytest.mark.parametrize(
    "spec",
    [
        "pettingzoo:classic.tictactoe_v3",
        "pettingzoo:classic.rps_v2",
        "pettingzoo.classic.rps.rps:env",
        "pettingzoo:mpe2.simple_adversary_v3",
        f"pettingzoo:{EXAMPLES}_parallel_v0",
        f"pettingzoo:{EXAMPLES}_parallel_cust_agentid_v0",
        f"pettingzoo.{EXAMPLES}_env_v0:raw_env",
        f"pettingzoo.{EXAMPLES}_env_action_mask_info_v0:raw_env",
        f"pettingzoo.{EXAMPLES}_env_action_mask_obs_v0:raw_env",
        f"pettingzoo.{EXAMPLES}_env_cust_agentid_v0:raw_env",
    ],
)
def test_streams_equal_those_of_a_plain_pettingzoo_loop(spec, monkeypatch):
    # The generated games sample observations from unseeded spaces.
    monkeypatch.setitem(vars(np.random.bit_generator), "randbits", lambda bits: 7)
    options = {"max_cycles": 40} if spec.endswith("raw_env") else {}
    plain = PlainLoop(create_plain_game(spec, options))
    max_steps = MAX_PARALLEL_STEPS if isinstance(plain.env, pettingzoo.ParallelEnv) else 0
    recorder, events = play(
        spec, episodes=2, max_steps=max_steps, environment_options=format_options(options)
    )
    for seed in RUN.environment_seed, None:
        plain.play_episode(seed)
    assert len(plain.streams) >= 2
    assert recorder.streams == plain.streams
    expected_returns = [item for returns in plain.returns for item in returns.items()]
    assert [(row[0], row[2]) for row in list_player_rows(events)] == expected_returns


def test_turn_has_the_players_own_observation_and_all_rewards_since_its_last_turn():
    recorder, _ = play(Alternating, episodes=1)
    assert recorder.streams == {
        "a": [(FIRST, 0, [0]), (MID, 1 + 20, [2]), (TERMINATED, 3 + 40, [4])],
        "b": [(FIRST, 0, [101]), (MID, 10 + 2 + 30, [103]), (TERMINATED, 4, [104])],
    }


def test_episode_row_has_the_games_steps_and_the_first_players_return():
    _, events = play(Alternating, episodes=1)
    assert list_player_rows(events) == [("a", 2, 64, "terminated"), ("b", 2, 46, "terminated")]
    assert (get_column(events, "steps"), get_column(events)) == ([4], [64])


@pytest.mark.parametrize(
    ("budget", "outcome"),
    [({"episodes": 1, "max_steps": 3}, "truncated"), ({"steps": 3}, "budget")],
)
def test_limit_gives_the_waiting_player_its_final_observation_and_reward(budget, outcome):
    recorder, events = play(Alternating, **budget)
    assert recorder.streams["a"][-1] == (TRUNCATED, 3, [3])
    assert recorder.streams["b"][-1] == (TRUNCATED, 10 + 2 + 30, [103])
    assert list_player_rows(events) == [("a", 2, 24, outcome), ("b", 1, 42, outcome)]


def test_players_join_and_finish_separately_without_a_reset():
    recorder, events = play(Staggered, episodes=1)
    assert recorder.streams == {
        "steady": [(FIRST, 0, [0]), (MID, 1, [1]), (MID, 2, [2]), (TRUNCATED, 3, [3])],
        "early": [(FIRST, 0, [0]), (MID, 1, [1]), (TERMINATED, 2, [2])],
        "late": [(FIRST, 0, [1]), (MID, 1 + 2, [2]), (TERMINATED, 3, [3])],
        "absent": [],
    }
    assert list_player_rows(events) == [
        ("steady", 3, 6, "truncated"),
        ("early", 2, 3, "terminated"),
        ("late", 2, 6, "terminated"),
        ("absent", 0, 0, "truncated"),
    ]


def test_player_that_terminates_on_the_budgets_last_step_keeps_its_outcome():
    _, events = play(Staggered, steps=2)
    outcomes = {player: outcome for player, _, _, outcome in list_player_rows(events)}
    assert (outcomes["early"], outcomes["steady"]) == ("terminated", "budget")


def test_terminal_mask_of_zeros_allows_every_action():
    recorder, _ = play(Staggered, episodes=1)
    assert [mask.tolist() for mask in recorder.masks["early"][1:]] == [[1, 0], [1, 1]]


def test_final_info_is_logged_for_each_player():
    _, events = play(Staggered, episodes=1)
    assert get_metric(events, "early/score") == [(3, 2)]
    assert get_metric(events, "late/score") == [(3, 3)]


@IGNORES_OLD_API
def test_generated_players_are_evaluated_without_changing_training():
    game = f"pettingzoo:{EXAMPLES}_parallel_v0"
    settings = {"episodes": 3, "max_steps": 5}
    plain = execute_run("random", game, **settings)
    evaluated = execute_run("random", game, evaluation_episodes=1, evaluate_every=1, **settings)
    training = [event for event in select_events(evaluated, Episodes) if not event.evaluation]
    assert len(get_column(evaluated, evaluation=True)) == 3
    assert list_player_rows(training) == list_player_rows(plain)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("undeclared", "stranger, which is not among the players that it declared"),
        ("nan", "for the player steady, gave step kind 2 and the reward nan"),
        ("no observation", "gave no observation for 'early'"),
        ("no flag", "removed 'early' from its agents, but did not terminate or truncate it"),
    ],
)
def test_invalid_game_is_reported(fault, message):
    with pytest.raises(ProtocolError, match=message):
        play(Staggered, episodes=1, environment_options={"fault": fault})
