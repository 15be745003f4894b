"""Games whose players or whose environment are in other processes, and in other languages."""

import shlex
import struct

import pytest
from conformance.faulty import filter_by_status, run_check

from rlwire.experiment import load
from rlwire.glue.errors import ProtocolError
from rlwire.glue.turns import GameCommand
from rlwire.v1 import environment_pb2, environment_pb2_grpc, task_pb2
from support import (
    ROOT,
    assert_same_rows,
    run_cli,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.games import DILEMMA, TIC_TAC_TOE, TIT_FOR_TAT
from support.grpc_servers import connect_environment, serve_servicer

GAMES = ROOT / "tests/support/games.py"
JAVASCRIPT_AGENT = "javascript/agent.js"
GENERATED = "pettingzoo.test.example_envs.generated_agents_env_action_mask_info_v0:raw_env"


@pytest.mark.slow
def test_javascript_plays_python_with_the_same_rows_on_every_link(run, shared, get_example_address):
    def play(python_agent, game, **flags):
        players = {"row": get_example_address(JAVASCRIPT_AGENT), "column": python_agent}
        options = {"row": {"epsilon": 0.25}}
        return run(None, game, players=players, player_options=options, runs=2, episodes=4, **flags)

    expected = play(TIT_FOR_TAT, DILEMMA, in_process=True)
    assert len(set(expected.players["return"])) > 2
    game = shared("env", DILEMMA)
    for link, python_agent, flags in (
        ("in-process", TIT_FOR_TAT, {}),
        ("direct", shared("agent", TIT_FOR_TAT), {}),
        ("relay", shared("agent", TIT_FOR_TAT), {"link": "relay", "transport": "grpc"}),
    ):
        results = play(python_agent, game, **flags)
        assert results.configs[0].link == link
        assert_same_rows(results, expected)


@pytest.mark.slow
def test_killed_game_resumes_with_the_same_rows(run, shared, get_example_command, tmp_path):
    javascript = f"cmd:{shlex.join(get_example_command(JAVASCRIPT_AGENT))}"
    game = shared("env", DILEMMA)
    controller = start_cli(
        *("run", "--env", game, "--agent", TIT_FOR_TAT, "--player", f"row={javascript}"),
        *("-P", "row.epsilon=0.25", "--runs", 3, "--episodes", 30, "--workers", 1),
        *("--no-picture", "--out", "killed"),
    )
    wait_until((tmp_path / "killed/players.csv").exists)
    controller.kill()
    wait_for_exit(controller)
    assert load("killed").manifest.status == "running"
    resumed = run_cli("resume", "killed", "--no-picture")
    assert resumed.returncode == 0, resumed.stderr
    flags = {"players": {"row": javascript}, "player_options": {"row": {"epsilon": 0.25}}}
    expected = run(TIT_FOR_TAT, DILEMMA, runs=3, episodes=30, in_process=True, **flags)
    assert_same_rows(load("killed"), expected)


@pytest.mark.slow
def test_hosted_self_play_has_the_rows_of_a_run_in_process(run, shared):
    flags = {"players": {"column": "self"}, "runs": 1, "episodes": 4, "evaluate": 1}
    hosted = run("sarsa", shared("env", DILEMMA), link="hosted", **flags)
    assert hosted.configs[0].link == "hosted"
    assert_same_rows(hosted, run("sarsa", DILEMMA, in_process=True, **flags))


@pytest.mark.slow
def test_remote_players_think_at_the_same_time(run, serve, tmp_path):
    server = serve("agent", f"{GAMES}:Rendezvous", "--allow=name", "--allow=peer", "-Adirectory=.")
    players = dict.fromkeys(["row", "column"], server.address)
    options = {"row": {"name": "a", "peer": "b"}, "column": {"name": "b", "peer": "a"}}
    results = run(
        None, DILEMMA, players=players, player_options=options, runs=1, episodes=1, in_process=True
    )
    assert results.players["steps"].tolist() == [10, 10]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The old environment creation API")  # In pettingzoo.test.
def test_served_game_with_generated_players_has_the_same_rows(run, serve):
    flags = {"runs": 1, "episodes": 2, "in_process": True}
    served = run("random", serve("env", GENERATED, "-Emax_cycles=10").address, **flags)
    assert_same_rows(served, run("random", GENERATED, env_options={"max_cycles": 10}, **flags))


def test_q_learning_wins_nim_over_lines(run, get_example_command):
    game = f"pipe:{shlex.join(get_example_command('lua/nim.lua'))}"
    results = run(
        "q-learning", game, players={"second": "random"}, runs=1, episodes=300, evaluate=50
    )
    assert results.select_player("first").evaluation["return"].mean() > 0.8


@pytest.mark.parametrize("game", [TIC_TAC_TOE, "lua/nim.lua"])
def test_valid_game_passes_the_check(game, get_example_command):
    if game.endswith(".lua"):
        game = f"pipe:{shlex.join(get_example_command(game))}"
    outcomes = run_check("environment", game)
    assert not filter_by_status("FAIL", outcomes)
    assert filter_by_status("ok", outcomes).keys() >= {"turns", "players", "truncation"}


class Duel(environment_pb2_grpc.EnvironmentServiceServicer):
    """A game written from the protos alone. `a` moves, `b` moves, and the higher action wins."""

    def __init__(self, fault=""):
        self.fault = fault

    def Session(self, requests, context):
        space = {"discrete": {"count": 3}}
        task = task_pb2.Task(observations=space, actions=space, min_reward=-1, max_reward=1)
        actions = {}
        for request in requests:
            response = environment_pb2.EnvironmentServiceSessionResponse()
            if request.HasField("open"):
                response.open.task.game.players.add(name="a", task=task)
                response.open.task.game.players.add(name="b", task=task)
            else:
                response.step_players.SetInParent()
                for player, kind, reward in self.list_turns(request.step_players, actions):
                    response.step_players.turns.add(
                        player=player, kind=kind, reward=reward, observation=[bytes(4)]
                    )
            yield response

    def list_turns(self, request, actions):
        if request.command == environment_pb2.GAME_COMMAND_RESET:
            return [("a", "STEP_KIND_MID", 0)]
        if request.command == environment_pb2.GAME_COMMAND_TRUNCATE:
            return [] if self.fault == "truncation" else [("a", "STEP_KIND_TRUNCATED", 0)]
        (entry,) = request.actions
        (actions[entry.player],) = struct.unpack("<i", entry.action[0])
        if entry.player == "a":
            return [("b", "STEP_KIND_MID", 0)]
        reward = (actions["a"] > actions["b"]) - (actions["a"] < actions["b"])
        reward *= 2 if self.fault == "players" else 1
        turns = [("b", "STEP_KIND_TERMINATED", -reward), ("a", "STEP_KIND_TERMINATED", reward)]
        return turns[:1] if self.fault == "turns" else turns


def serve_duel(fault=""):
    return serve_servicer(
        environment_pb2_grpc.add_EnvironmentServiceServicer_to_server, Duel(fault)
    )


def test_game_written_from_the_protos_gives_each_player_its_reward(run):
    with serve_duel() as address:
        results = run("random", address, runs=1, episodes=20)
    first_returns, second_returns = results.players["return"].reshape(-1, 2).T
    assert set(first_returns) == {-1, 0, 1}
    assert (first_returns == -second_returns).all()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("turns", "without a final turn for a"),
        ("truncation", "without a final turn for a"),
        ("players", "declares -1 to 1"),
    ],
)
def test_check_names_the_rule_that_a_game_violates(rule, message):
    with serve_duel(rule) as address:
        assert message in filter_by_status("FAIL", run_check("environment", address))[rule]


@pytest.mark.slow
def test_server_rejects_actions_that_omit_a_player(shared):
    with connect_environment(shared("env", DILEMMA)) as factory, factory.open({}, [0], [0]) as game:
        game.step_players(GameCommand.RESET, {})
        actions = {"row": game.task.players["row"].actions.zeros(1)}
        with pytest.raises(
            (ProtocolError, ValueError), match=r"one for each of \['row', 'column'\]"
        ):
            game.step_players(GameCommand.ACT, actions)
