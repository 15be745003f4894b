"""Games through the Python API, studies and reports."""

from functools import partial

import numpy as np
import pytest

from rlwire.analysis.summary import format_summary
from rlwire.experiment import Stepper, load, report, resume, run_study
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.events import Episodes, Snapshot
from rlwire.glue.loop.games.entries import SelfPlayFactory
from rlwire.glue.loop.games.lineup import Lineup
from support import assert_same_rows
from support.games import (
    ALWAYS_DEFECT,
    DILEMMA,
    TIC_TAC_TOE,
    TIT_FOR_TAT,
    Counter,
    Curriculum,
    Staggered,
)
from support.plans import create_factories, execute_run, get_column, select_events

INLINE = {"in_process": True, "picture": False}


@pytest.fixture
def play(run):
    return partial(run, in_process=True)


def get_returns(results, player, table="players"):
    rows = getattr(results, table)
    return rows["return"][rows["player"] == player].tolist()


@pytest.mark.slow
def test_random_tic_tac_toe_matches_the_exact_probabilities():
    episode_count = 3_000
    returns = np.array(get_column(execute_run("random", TIC_TAC_TOE, episodes=episode_count)))
    for value, probability in (1, 737 / 1260), (-1, 121 / 420), (0, 8 / 63):
        standard_error = np.sqrt(probability * (1 - probability) / episode_count)
        assert np.mean(returns == value) == pytest.approx(probability, abs=3 * standard_error)


@pytest.mark.slow
def test_default_q_learning_nears_the_best_response_to_random_tic_tac_toe(play):
    """The best response to random play scores 191/192 as X."""
    players = {"player_2": "random"}
    results = play(
        "q-learning", TIC_TAC_TOE, players=players, runs=1, episodes=10_000, evaluate=1_000
    )
    assert np.mean(get_returns(results, "player_1", "player_evaluation")) >= 0.95


def test_players_table_has_the_exact_scores_of_the_prisoners_dilemma(play):
    players = {"row": TIT_FOR_TAT, "column": ALWAYS_DEFECT}
    results = play(None, DILEMMA, players=players, env_options={"rounds": 7}, runs=1, episodes=1)
    assert (results.folder / "players.csv").read_text().splitlines() == [
        "config,run,episode,player,steps,return,outcome",
        "0,0,0,row,7,6.0,truncated",
        "0,0,0,column,7,11.0,truncated",
    ]


def test_agent_fills_each_player_with_an_independent_learner(play):
    results = play("random", DILEMMA, runs=1, episodes=5)
    assert get_returns(results, "row") != get_returns(results, "column")


def test_player_options_apply_to_that_player_only(play):
    results = play(
        "sarsa",
        DILEMMA,
        agent_options={"epsilon": 0.25},
        players={"column": "sarsa"},
        player_options={"column": {"epsilon": 0.5}},
        runs=1,
        episodes=1,
    )
    for player, epsilon in ("row", 0.25), ("column", 0.5):
        assert results.select_player(player).configs[0].agent.options["epsilon"] == epsilon


def test_player_view_has_only_its_own_returns_and_metrics(play):
    players = {"row": ALWAYS_DEFECT, "column": Counter}
    results = play(None, DILEMMA, players=players, runs=1, episodes=3, evaluate=1)
    column = results.select_player("column")
    assert column.episodes["return"].tolist() == [0, 10, 0]
    assert column.evaluation["return"].tolist() == [10]
    assert column.metrics[["name", "value"]].tolist() == [("column/episodes", 3)]
    assert not len(results.select_player("row").metrics)


@pytest.mark.parametrize("opponent", ["random", "self"])
def test_evaluation_does_not_change_training(play, opponent):
    settings = {"players": {"column": opponent}, "runs": 1, "episodes": 6}
    plain = play("sarsa", DILEMMA, **settings)
    evaluated = play("sarsa", DILEMMA, evaluate=2, evaluate_every=2, **settings)
    assert len(evaluated.player_evaluation) == 3 * 2 * 2
    np.testing.assert_array_equal(evaluated.players, plain.players)


@pytest.mark.parametrize(
    ("game", "players"),
    [
        (TIC_TAC_TOE, {}),
        (TIC_TAC_TOE, {"player_2": SelfPlayFactory()}),
        ("pettingzoo:mpe2.simple_v3", {}),
        (Curriculum, {}),
    ],
)
def test_run_resumes_exactly_from_a_snapshot(game, players, snapshot_every_step):
    def execute(**settings):
        learner, _ = create_factories("q-learning" if game == TIC_TAC_TOE else "random", game)
        options = {f"{player}.every": "2" for player in players}
        lineup = Lineup({"*": learner, **players})
        return execute_run(lineup, game, episodes=6, agent_options=options, **settings)

    def list_rows(events):
        return [row[1:] for event in select_events(events, Episodes) for row in event.players]

    events = execute(snapshot_seconds=1e-9)
    index = [index for index, event in enumerate(events) if isinstance(event, Snapshot)][2]
    assert list_rows(events[index:])
    assert list_rows(execute(snapshot=events[index].data)) == list_rows(events[index:])


def test_extended_game_has_the_rows_of_an_unbroken_one(play):
    settings = {"players": {"column": "random"}, "evaluate": 1}
    short = play("sarsa", DILEMMA, runs=1, episodes=3, **settings)
    extended = resume(short.folder, runs=2, episodes=5, **INLINE)
    assert_same_rows(extended, play("sarsa", DILEMMA, runs=2, episodes=5, **settings))


def test_resume_restores_a_deleted_players_table(play):
    results = play("random", DILEMMA, runs=2, episodes=3)
    expected = results.players
    (results.folder / "players.csv").unlink()
    np.testing.assert_array_equal(resume(results.folder, **INLINE).players, expected)


def test_self_play_copy_is_frozen_between_renewals(play):
    options = {"column": {"every": 3}}
    results = play(
        Counter, DILEMMA, players={"column": "self"}, player_options=options, runs=1, episodes=6
    )
    # The learner defects in odd episodes. Its copies are from episodes 0 and 3.
    assert get_returns(results, "row") == [30, 50, 30, 10, 0, 10]


def test_self_play_swaps_seats_in_odd_episodes(play):
    options = {"column": {"swap": True}}
    results = play(
        Counter, DILEMMA, players={"column": "self"}, player_options=options, runs=1, episodes=4
    )
    assert get_returns(results, "column") == [30, 50, 30, 50]


def test_saved_player_is_a_frozen_opponent_in_either_seat(play):
    settings = {"runs": 1, "save_agents": True}
    trained = play(Counter, DILEMMA, players={"column": "random"}, episodes=3, **settings)
    players = {"row": TIT_FOR_TAT, "column": f"saved:{trained.folder}"}
    results = play(None, DILEMMA, players=players, runs=1, episodes=2)
    assert get_returns(results, "column") == [14, 14]  # It always defects.


def test_saved_learner_acts_as_it_did_in_its_evaluation(play):
    trained = play("q-learning", DILEMMA, runs=1, episodes=20, evaluate=1, save_agents=True)
    players = dict.fromkeys(["row", "column"], f"saved:{trained.folder}")
    replayed = play(None, DILEMMA, players=players, runs=1, episodes=1)
    assert replayed.players["return"].tolist() == trained.player_evaluation["return"].tolist()
    with pytest.raises(OptionError, match="has saved agents for row, column"):
        trained.load_agent()
    assert trained.load_agent(player="column").act([0, 0]) in (0, 1)


def test_load_continues_each_players_agent(play):
    trained = play(Counter, DILEMMA, runs=1, episodes=3, save_agents=True)
    results = play(Counter, DILEMMA, runs=1, episodes=2, load=str(trained.folder))
    assert get_returns(results, "column") == [10, 30]


def test_strangers_directory_cannot_run_a_players_code(play):
    results = play("random", "mountain-car", runs=1, episodes=1, max_steps=1)
    path = results.folder / "experiment.json"
    lineup = '"players:{\\"a\\": \\"marker.py:Agent\\"}"'
    path.write_text(path.read_text().replace('"spec": "random"', f'"spec": {lineup}'))
    with pytest.raises(OptionError, match=r"run code named by marker\.py:Agent"):
        resume(results.folder, runs=2, **INLINE)


@pytest.fixture(scope="module")
def tournament(tmp_path_factory):
    agents = {"tit-for-tat": {"use": TIT_FOR_TAT}, "defect": {"use": ALWAYS_DEFECT}}
    study = {
        "players": {"row": agents, "column": agents},
        "environments": {"dilemma": {"use": DILEMMA}},
    }
    directory = tmp_path_factory.mktemp("tournament")
    return run_study(study, out=directory, runs=2, episodes=2, **INLINE).folder


@pytest.mark.slow
def test_cross_play_table_has_each_agent_against_each_other_in_the_named_seat(tournament):
    result = report(tournament, player="column")
    assert [findings.group.title for findings in result.findings] == [
        "dilemma as column against tit-for-tat, 2 episodes",
        "dilemma as column against defect, 2 episodes",
    ]
    table = (result.page.parent / "all-cross-play-1.md").read_text().splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[:4]]
    assert cells[0] == ["agent", "against tit-for-tat", "against defect"]
    assert [[row[0], *(float(cell.split()[0]) for cell in row[1:])] for row in cells[2:]] == [
        ["tit-for-tat", 30, 9],
        ["defect", 14, 10],
    ]
    assert "[" in cells[2][1]
    assert "<h2>Cross-play</h2>" in result.page.read_text()


def test_summary_ranks_each_seat_against_each_opponent(tournament):
    headings = [line for line in format_summary(load(tournament)).splitlines() if "best" in line]
    assert [heading.partition(",")[0] for heading in headings] == [
        f"dilemma as {player} against {opponent}"
        for player in ("row", "column")
        for opponent in ("tit-for-tat", "defect")
    ]


def test_study_sweeps_one_player():
    study = {
        "agents": {"random": {}},
        "players": {"column": {"sarsa": {"grid": {"epsilon": [0.25, 0.5]}}}},
        "environments": {"dilemma": {"use": DILEMMA}},
    }
    results = run_study(study, out="sweep", runs=2, episodes=1, **INLINE)
    configs = results.select_player("column").configs
    assert [config.agent.options["epsilon"] for config in configs] == [0.25, 0.5]
    assert format_summary(results).startswith("dilemma as column against random")


@pytest.mark.parametrize(
    ("agent", "env", "flags", "message"),
    [
        ("random", DILEMMA, {"players": {"colum": "random"}}, "Did you mean column"),
        (None, DILEMMA, {"players": {"row": "random"}}, "the player column has no agent"),
        ("random", "acrobot", {"players": {"row": "random"}}, "this environment has no players"),
        ("random", DILEMMA, {"players": {"a.b": "random"}}, "expected 1 to 32 letters"),
        ("random", DILEMMA, {"player_options": {"row": {"a": 1}}}, "Add --player row=SPEC"),
        (TIT_FOR_TAT, DILEMMA, {"players": {"row": "self"}}, "can save its state"),
        ("self", DILEMMA, {}, "Give it as --player NAME=self"),
        ("random", Staggered, {"record": True}, "--record needs an environment with one agent"),
        ("random", "pettingzoo:classic.tictactoe", {}, "Did you mean classic.tictactoe_v3"),
    ],
)
def test_invalid_setup_is_refused(play, agent, env, flags, message):
    with pytest.raises(OptionError, match=message):
        play(agent, env, **flags)


def test_stepper_refuses_a_game():
    with pytest.raises(OptionError, match="is a game"):
        Stepper("random", DILEMMA)
