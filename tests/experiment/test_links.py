import numpy as np
import pandas as pd
import pytest

from support import assert_same_rows, run_cli
from support.tcp_proxy import TcpProxy

SMALL = {"runs": 5, "episodes": 3, "max_steps": 150, "agent_options": {"order": 3}}


@pytest.fixture
def servers(shared):
    return shared("agent", "sarsa"), shared("env", "acrobot")


@pytest.mark.parametrize("lanes", [None, 1, 2])
@pytest.mark.parametrize("link", ["direct", "relay"])
def test_rows_do_not_depend_on_link_or_lanes(run, servers, link, lanes):
    remote = run(*servers, link=link, lanes=lanes, **SMALL)
    assert remote.configs[0].link == link
    assert_same_rows(remote, run("sarsa", "acrobot", **SMALL))


def test_one_component_may_be_remote(run, servers):
    local = run("sarsa", "acrobot", **SMALL)
    for pair in ((servers[0], "acrobot"), ("sarsa", servers[1])):
        mixed = run(*pair, **SMALL)
        assert mixed.configs[0].link == "in-process"
        assert_same_rows(mixed, local)


@pytest.mark.parametrize("mode", [{}, {"spawn": True}, {"spawn": True, "link": "relay"}], ids=str)
@pytest.mark.slow
def test_rows_do_not_depend_on_worker_count(run, mode):
    settings = SMALL | {"runs": 12, "lanes": 3}
    assert_same_rows(
        run("sarsa", "acrobot", workers=2, **mode, **settings), run("sarsa", "acrobot", **settings)
    )


def test_run_does_not_depend_on_run_count(run):
    few, many = (run("sarsa", "acrobot", runs=runs, episodes=5).episodes for runs in (5, 100))
    np.testing.assert_array_equal(few[few["run"] == 3], many[many["run"] == 3])


@pytest.mark.parametrize("agent", ["sarsa", "random"])
def test_seed_determines_rows(run, agent):
    first, again, other = (
        run(agent, "acrobot", runs=4, episodes=3, seed=seed).episodes["steps"] for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert len({*map(tuple, np.concatenate([first, other]).reshape(8, 3))}) == 8


def test_episode_rows_match_hand_computed_values(run, faulty_server):
    rows = run("random", faulty_server, runs=2, episodes=5).episodes
    assert rows.tolist() == [
        (0, run, episode, 3, 3.0, 1.75, "terminated") for run in range(2) for episode in range(5)
    ]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"episodes": 1, "max_steps": 2}, [(2, "truncated")]),
        ({"episodes": 1, "max_steps": 3}, [(3, "terminated")]),
        ({"steps": 7}, [(3, "terminated"), (3, "terminated"), (1, "budget")]),
        ({"steps": 6}, [(3, "terminated"), (3, "terminated")]),
    ],
)
def test_outcome_at_step_limit_and_budget(run, faulty_server, limits, expected):
    assert (
        run("random", faulty_server, runs=1, **limits).episodes[["steps", "outcome"]].tolist()
        == expected
    )


@pytest.mark.parametrize(("at", "steps"), [(3, 2), (4, 3)])
def test_diverged_lane_ends_alone(run, faulty_server, at, steps):
    options = {"fault": "diverge", "at": at}
    rows = run(faulty_server, faulty_server, agent_options=options, runs=2, episodes=2).episodes
    expected = [(0, steps, "diverged"), (1, 3, "terminated"), (1, 3, "terminated")]
    assert rows[["run", "steps", "outcome"]].tolist() == expected


def test_auto_link_uses_any_server_that_can_host(run, shared, servers, faulty_server):
    def get_link(*pair):
        return run(*pair, runs=1, episodes=1, max_steps=5).configs[0].link

    assert (
        get_link(*servers)
        == get_link(faulty_server, servers[1])
        == get_link(servers[0], faulty_server)
        == "direct"
    )
    assert get_link(faulty_server, faulty_server) == "relay"


def test_server_options_are_defaults(run, serve):
    address = serve("env", "mountain-car", "-E", "start=rest").address

    def get_start_option(**options):
        results = run("random", address, env_options=options, runs=1, steps=1)
        return results.configs[0].environment.options["start"]

    assert [get_start_option(**options) for options in ({}, {"start": "uniform"}, {})] == [
        "rest",
        "uniform",
        "rest",
    ]


def test_unix_socket_gives_same_rows(run, serve, tmp_path):
    agent = serve("agent", "sarsa", "--listen", "unix:agent.sock", cwd=tmp_path).address
    assert_same_rows(run(agent, "acrobot", **SMALL), run("sarsa", "acrobot", **SMALL))


@pytest.mark.parametrize("link", ["direct", "relay"])
@pytest.mark.slow
def test_proxy_variables_are_ignored_on_loopback(link, faulty_server):
    proxy = TcpProxy(faulty_server)
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), f"http://{proxy.address}")
    arguments = "--agent", "random", "--env", "acrobot", "--steps=5", "--runs=1", "--no-picture"
    result = run_cli(
        "run",
        "--spawn",
        "--link",
        link,
        *arguments,
        env=proxies | {"no_proxy": "", "no_grpc_proxy": ""},
    )
    proxy.close()
    assert result.returncode == 0, result.stderr
    assert proxy.connections == 0


def test_pandas_reads_same_rows_from_results_and_file(run):
    results = run("sarsa", "mountain-car", runs=3, episodes=2)
    from_file = pd.read_csv(results.folder / "episodes.csv")
    assert ",".join(from_file) == "config,run,episode,steps,return,discounted_return,outcome"
    from_file = from_file.sort_values(["run", "episode"], ignore_index=True)
    pd.testing.assert_frame_equal(pd.DataFrame(results.episodes), from_file)
