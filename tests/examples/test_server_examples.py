"""The gRPC servers in other languages pass the conformance check, and learn over every link."""

import shlex
import subprocess

import gymnasium
import numpy as np
import psutil
import pytest
from conformance.faulty import Corridor, filter_by_status, run_check, serve_service

from rlwire.glue.errors import OptionError, RlwireError
from rlwire.glue.interfaces import Timestep
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task
from support import ROOT, assert_same_rows, wait_until
from support.grpc_servers import connect_agent, connect_environment

JAVASCRIPT_AGENT = "javascript/agent.js"
JAVASCRIPT_ENVIRONMENT = "javascript/environment.js"
TUTORIAL_AGENT = "javascript/tutorial.js"
# The compiled examples are slow to build.
SARSA_AGENTS = [
    JAVASCRIPT_AGENT,
    pytest.param("cpp/agent", marks=pytest.mark.slow),
    pytest.param("go/agent", marks=pytest.mark.slow),
]
MINIMAL_AGENTS = [TUTORIAL_AGENT, "cpp/q_learning", "go/q_learning"]
MINIMAL_ENVIRONMENTS = ["javascript/corridor.js", "cpp/corridor", "go/corridor"]
# A random policy is as likely to fall into the hole as to reach the goal.
FROZEN_LAKE = ("env", "gym:FrozenLake-v1", "-Eis_slippery=false", '-Edesc=["HFSFG"]')
LANES = np.zeros(1, np.int32)
UNIT_TASK = Task(gymnasium.spaces.Box(0, 1, (1,), np.float64), gymnasium.spaces.Discrete(2))


def get_returns_by_run(results):
    return results.episodes["return"].reshape(len(results.runs), -1)


def run_on_both_links(run, agent, env, **flags):
    direct = run(agent, env, link="direct", **flags)
    relay = run(agent, env, link="relay", **flags)
    assert (direct.configs[0].link, relay.configs[0].link) == ("direct", "relay")
    return direct, relay


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *SARSA_AGENTS,
        JAVASCRIPT_ENVIRONMENT,
        "cpp/environment",
        *MINIMAL_AGENTS,
        *MINIMAL_ENVIRONMENTS,
    ],
)
def test_example_passes_conformance_check(get_example_address, name):
    role = "environment" if "environment" in name or "corridor" in name else "agent"
    outcomes = run_check(role, get_example_address(name), steps=100)
    assert not filter_by_status("FAIL", outcomes)
    assert filter_by_status("warn", outcomes).keys() <= {"latency"}
    assert filter_by_status("ok", outcomes).keys() >= {"seeds", "lanes", "sessions"}


@pytest.mark.parametrize("name", [*MINIMAL_AGENTS, *MINIMAL_ENVIRONMENTS])
def test_minimal_example_has_at_most_45_lines(name):
    suffix = {"javascript": "", "cpp": ".cc", "go": "/main.go"}[name.partition("/")[0]]
    lines = (ROOT / "examples" / f"{name}{suffix}").read_text(encoding="utf-8").splitlines()
    assert len(lines) <= 45
    assert max(map(len, lines)) <= 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env"),
    list(zip(MINIMAL_AGENTS, np.roll(MINIMAL_ENVIRONMENTS, 1).tolist(), strict=True)),
)
def test_minimal_agent_learns_corridor_of_another_language(run, get_example_address, agent, env):
    options = {"agent_options": {"epsilon": 0}, "env_options": {"length": 5, "slip": 0}}
    results = run(*map(get_example_address, (agent, env)), runs=3, episodes=30, **options)
    assert get_returns_by_run(results)[:, -1].tolist() == [-4] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", SARSA_AGENTS)
def test_agent_learns_mountain_car(run, shared, get_example_address, name):
    flags = {"runs": 8, "episodes": 6, "max_steps": 300, "agent_options": {"alpha": 0.01}}
    env = shared("env", "mountain-car")
    direct, relay = run_on_both_links(run, get_example_address(name), env, **flags)
    assert_same_rows(direct, relay)
    assert get_returns_by_run(direct)[:, 0].mean() < -290
    assert get_returns_by_run(direct)[:, -2:].mean() > -220


@pytest.mark.slow
def test_tutorial_agent_learns_frozen_lake(run, shared, get_example_address):
    agent = get_example_address(TUTORIAL_AGENT)
    for results in run_on_both_links(run, agent, shared(*FROZEN_LAKE), runs=2, episodes=60):
        assert get_returns_by_run(results)[:, -20:].mean() > 0.8


@pytest.mark.slow
def test_java_agent_passes_conformance_check(get_example_address):
    outcomes = run_check("agent", get_example_address("java/agent"))
    assert not filter_by_status("FAIL", outcomes)
    assert filter_by_status("ok", outcomes).keys() >= {"seeds", "lanes", "masks"}


@pytest.mark.slow
def test_java_agent_learns_frozen_lake(run, shared, get_example_address):
    agent = get_example_address("java/agent")
    flags = {"runs": 2, "episodes": 60, "lanes": 2}
    direct, relay = run_on_both_links(run, agent, shared(*FROZEN_LAKE), **flags)
    assert_same_rows(direct, relay)
    assert get_returns_by_run(direct)[:, -20:].mean() > 0.8


@pytest.mark.slow
def test_sarsa_learns_puddle_world(run, shared, get_example_address):
    env = get_example_address(JAVASCRIPT_ENVIRONMENT)
    direct, relay = run_on_both_links(run, shared("agent", "sarsa"), env, runs=4, episodes=15)
    assert_same_rows(direct, relay)
    assert get_returns_by_run(direct)[:, 0].mean() < -150
    assert np.median(get_returns_by_run(direct)[:, -5:]) > -70


@pytest.mark.slow
def test_sarsa_learns_cart_pole(run, shared, get_example_address):
    env = get_example_address("cpp/environment")
    direct, relay = run_on_both_links(run, shared("agent", "sarsa"), env, runs=8, steps=1_500)
    assert_same_rows(direct, relay)
    rows = direct.episodes
    assert rows["steps"][rows["episode"] == 0].mean() < 30
    final_lengths = [rows["steps"][rows["run"] == index][-3:-1].mean() for index in range(8)]
    assert np.median(final_lengths) > 100


@pytest.mark.slow
def test_two_javascript_commands_learn_and_exit(run, get_example_command):
    commands = [get_example_command(JAVASCRIPT_AGENT), get_example_command(JAVASCRIPT_ENVIRONMENT)]
    # The servers that other tests share have the same commands.
    previous_children = set(psutil.Process().children(recursive=True))
    results = run(
        *(f"cmd:{shlex.join(command)}" for command in commands),
        agent_options={"alpha": 0.01},
        runs=8,
        episodes=15,
        max_steps=300,
    )
    assert results.configs[0].link == "relay"
    assert get_returns_by_run(results)[:, 0].mean() < -300
    assert np.median(get_returns_by_run(results)[:, -5:]) > -70

    def have_commands_exited():
        new_children = set(psutil.Process().children(recursive=True)) - previous_children
        return not any(child.cmdline() in commands for child in new_children)

    wait_until(have_commands_exited)


@pytest.mark.parametrize(("instance_id", "expected_link"), [("1", "direct"), ("", "relay")])
def test_auto_link_is_direct_only_with_instance_id(run, shared, instance_id, expected_link):
    class IdentifiedCorridor(Corridor):
        def Describe(self, request, context):
            response = super().Describe(request, context)
            response.description.instance_id = instance_id
            return response

    with serve_service(IdentifiedCorridor()) as address:
        results = run(shared("agent", "sarsa"), address, runs=1, steps=5)
    assert results.configs[0].link == expected_link


def test_command_that_never_listens_is_reported(run):
    with pytest.raises(RlwireError, match='exited with status 1 before it printed "listening on'):
        run("cmd:false", "mountain-car")


@pytest.mark.parametrize("link", ["direct", "relay"])
def test_runs_are_split_to_fit_server_limits(run, shared, link):
    def run_corridor(max_lanes, workers):
        service = Corridor(max_lanes=max_lanes, max_sessions=1)  # It enforces both limits.
        with serve_service(service) as address:
            flags = {"runs": 5, "episodes": 3, "link": link, "workers": workers}
            return run(shared("agent", "sarsa"), address, **flags), service.session_lane_counts

    expected, _ = run_corridor(max_lanes=8, workers=1)
    results, lane_counts = run_corridor(max_lanes=2, workers=1)
    assert sorted(lane_counts[1:]) == [1, 2, 2]  # The first session is the preflight.
    assert_same_rows(expected, results)
    results, lane_counts = run_corridor(max_lanes=1, workers=2)
    assert lane_counts == [1] * 5
    assert_same_rows(expected, results)


@pytest.mark.parametrize("name", SARSA_AGENTS)
@pytest.mark.parametrize(("last_step_type", "bootstraps"), [(TRUNCATED, True), (TERMINATED, False)])
def test_agent_bootstraps_only_on_truncation(get_example_address, name, last_step_type, bootstraps):
    # At x = 0.5, order 1 has the features (1, 0), so with α = 1 a value becomes its target.
    # A reward of 10 makes the first action worth 10. A last reward of -1 then makes it worth 9
    # with bootstrapping, and -1 without.
    task = Task(gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2))
    options = {"order": "1", "alpha": "1", "lambda": "0"}
    with (
        connect_agent(get_example_address(name)) as factory,
        factory.open(options, [0], task) as agent,
    ):

        def step_agent(step_type, reward):
            observations = (np.full((1, 1), 0.5, np.float32),)
            timestep = Timestep(np.uint8([step_type]), np.float64([reward]), observations)
            (actions,) = agent.step(LANES, timestep).actions
            return actions.item()

        first_action = step_agent(FIRST, 0)
        step_agent(TERMINATED, 10)
        assert step_agent(FIRST, 0) == first_action
        step_agent(last_step_type, -1)
        assert (step_agent(FIRST, 0) == first_action) == bootstraps


@pytest.mark.slow
@pytest.mark.parametrize("name", SARSA_AGENTS)
def test_agent_reports_divergence(run, get_example_address, name):
    agent = get_example_address(name)
    results = run(agent, "acrobot", agent_options={"alpha": 1}, runs=2, steps=2_000)
    assert (results.episodes["outcome"] == "diverged").sum() == 2


@pytest.mark.parametrize("name", SARSA_AGENTS)
@pytest.mark.parametrize(
    ("env", "options", "expected_message"),
    [
        ("acrobot", {"alpah": 1}, "no option alpah. Choose from"),
        ("acrobot", {"alpha": "fast"}, "alpha must be from 0 to 1, not fast"),
        ("acrobot", {"order": 2.5}, "order must be an integer"),
        ("acrobot", {"order": 50}, "order 50 needs .* weights .* limit is 65536"),
        ("random-chain", {}, "needs box observations, not discrete"),
    ],
)
def test_agent_refuses_invalid_open(run, get_example_address, name, env, options, expected_message):
    with pytest.raises(RlwireError, match=expected_message):
        run(get_example_address(name), env, agent_options=options)


@pytest.mark.parametrize("name", SARSA_AGENTS)
def test_agent_survives_invalid_step(get_example_address, name):
    cases = [(1, 1, "lanes 0 to 0"), (-1, 1, "lanes 0"), (0, 2, "array")]
    with connect_agent(get_example_address(name)) as factory:
        for lane, observation_size, expected_message in cases:
            timestep = Timestep(np.uint8([MID]), np.zeros(1), (np.zeros((1, observation_size)),))
            with (
                factory.open({}, [0], UNIT_TASK) as agent,
                pytest.raises(OptionError, match=expected_message),
            ):
                agent.step(LANES + lane, timestep)


@pytest.mark.slow
def test_cart_pole_matches_gymnasium(get_example_address):
    reference = gymnasium.make("CartPole-v1").unwrapped
    actions = np.random.default_rng(0).integers(2, size=(300, 1), dtype=np.int32)
    with (
        connect_environment(get_example_address("cpp/environment")) as factory,
        factory.open({}, [0], [0]) as environment,
    ):
        terminated = True
        for action in actions:
            timestep = environment.step(LANES, np.uint8([terminated]), (action,))
            ((observation,),) = timestep.observations
            if terminated:
                reference.reset(seed=0)
                reference.state = observation.copy()
                terminated = False
                continue
            _, _, terminated, _, _ = reference.step(action.item())
            np.testing.assert_allclose(observation, reference.state, rtol=0, atol=1e-12)
            assert timestep.step_types.item() == (TERMINATED if terminated else MID)


@pytest.mark.parametrize("name", SARSA_AGENTS)
def test_server_refuses_port_in_use(get_example_address, get_example_command, name):
    command = [*get_example_command(name), get_example_address(name)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")
