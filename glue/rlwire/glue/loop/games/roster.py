"""Presents the agents of a game's players to the loop as one agent."""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import override

from rlwire.glue.arrays import Floats, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent, Decision, Footprint, RunInfo, SnapshotSupport, Timestep
from rlwire.glue.limits import MAX_PLAYERS
from rlwire.glue.loop.events import ENDED_DIVERGED, ENDED_TERMINATED, ENDED_TRUNCATED
from rlwire.glue.loop.games.entries import SELF_PLAY, LineupEntry
from rlwire.glue.loop.games.match import MATCH_KEY, ONLY_LANE, Match, PlayerStep
from rlwire.glue.loop.games.scores import PlayerScore, ScoreLog
from rlwire.glue.loop.games.seats import Seat, SelfPlaySeat
from rlwire.glue.loop.games.states import join_player_sections, split_player_sections
from rlwire.glue.task import FIRST, MID, TERMINATED, Task

type _Request = tuple[str, Seat, Timestep]  # A player, the seat that plays it, and its timestep.


class Roster(Agent):
    """Routes each turn of a `Match` to its player's agent, and the actions back.

    A declared player's agent is opened at once. A generated player's is opened at its first turn,
    and replaced whenever that player has other spaces.

    Args:
        get_entry: Returns the agent of a player.
        seed: The run's agent seed, from which each player's is derived.
        task: The game's task.
        run: The run.

    Attributes:
        score_log: The players' scores.
    """

    trusted = True  # Each seat's session is validated.

    def __init__(
        self, get_entry: Callable[[str], LineupEntry], seed: int, task: Task, run: RunInfo
    ) -> None:
        self.score_log = ScoreLog()
        self._get_entry = get_entry
        self._seed = seed
        self._run = run
        self._players = task.players or {}
        self._seats: dict[str, Seat] = {}
        self._copies: dict[str, SelfPlaySeat] = {}
        self._training_seats: dict[str, Seat] | None = None  # Set during an evaluation.
        self._swapped_seats: dict[str, Seat] = {}
        self._has_remote_seats = False
        self._scores: dict[str, PlayerScore] = {}
        self._decision = Decision(task.actions.zeros(1))
        self._threads = ThreadPoolExecutor(MAX_PLAYERS, "rlwire-player")
        try:
            self._open_declared_seats()
        except BaseException:
            self.close()
            raise
        self._describe_seats()

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        match: Match = timestep.info[0][MATCH_KEY]
        step_type = timestep[0].item()
        if step_type == FIRST:
            self._start_episode()
        game_turn_count = len(match.steps)
        if step_type > MID and any(turn.step_type == MID for turn, _ in match.steps):
            # The loop has reached a limit. Turns that the game had ended keep their outcomes.
            match.steps.sort(key=lambda step: step.turn.step_type == MID)
            game_turn_count = sum(turn.step_type != MID for turn, _ in match.steps)
            match.truncate_episode()
        has_diverged = False
        requests = []
        for index, step in enumerate(match.steps):
            request = self._score_turn(step, is_from_game=index < game_turn_count)
            if step.turn.step_type == MID:
                assert request is not None
                requests.append(request)
            elif request:
                player, seat, player_timestep = request
                decision = seat.agent.step(ONLY_LANE, player_timestep)
                has_diverged |= self._record_divergence(player, decision)
        for (player, _, _), decision in zip(requests, self._decide(requests), strict=True):
            match.actions[player] = decision.actions
            if decision.diverged:
                has_diverged |= self._record_divergence(player, decision)
        return self._decision._replace(diverged=(0,)) if has_diverged else self._decision

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return self._collect_metrics(lambda agent: agent.take_metrics(lanes) if agent.logs else {})

    @override
    def finish_runs(self, lanes: Ints) -> Mapping[str, Floats]:
        return self._collect_metrics(
            lambda agent: agent.finish_runs(lanes) if agent.logs_on_finish else {}
        )

    @override
    def set_learning(self, learning: bool) -> None:
        if learning == (self._training_seats is None):
            return
        self._swapped_seats = {}
        if self._training_seats is None:
            self._training_seats = dict(self._seats)
        else:
            for player, seat in self._seats.items():
                if seat is not self._training_seats.get(player):
                    seat.close()
            self._seats = self._training_seats
            self._training_seats = None
        for seat in self._seats.values():
            seat.set_learning(learning)

    @override
    def get_state(self, lane: int) -> bytes:
        states = {
            player: seat.agent.get_state(lane)
            for player, seat in self._seats.items()
            if seat.has_state
        }
        return join_player_sections(states)

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        states = split_player_sections(state)
        players = [name for name in states if name in self._seats and self._seats[name].has_state]
        if not players:
            raise OptionError(
                f"it has agents for {', '.join(states):.200}, but none of those players has an "
                "agent that can load a state."
            )
        for player in players:
            try:
                self._seats[player].agent.set_state(lane, states[player])
            except OptionError as error:
                raise OptionError(f"{player}: {error}") from None
        self._describe_seats()

    @override
    def snapshot(self, lane: int) -> bytes:
        sections = {player: seat.snapshot() for player, seat in self._seats.items()}
        return join_player_sections(sections) if all(sections.values()) else b""

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        sections = split_player_sections(snapshot)
        if sections.keys() != self._seats.keys():
            raise OptionError(f"it has the players {[*sections]}, expected {[*self._seats]}.")
        for player, section in sections.items():
            self._seats[player].restore(section)

    @override
    def close(self) -> None:
        with ExitStack() as stack:  # It closes the others too, if one raises an error.
            stack.callback(self._threads.shutdown)
            for seat in dict.fromkeys([*self._seats.values(), *self._get_training_seats()]):
                stack.push(seat)

    def _get_training_seats(self) -> list[Seat]:
        return list((self._training_seats or {}).values())

    def _open_declared_seats(self) -> None:
        entries = {player: self._get_entry(player) for player in self._players}
        copied = [player for player, entry in entries.items() if entry.is_self_play]
        session_counts = Counter(entry.factory for entry in entries.values())
        for factory, session_count in session_counts.items():
            factory.sessions_overlap |= session_count > 1
            if factory.is_remote and session_count > (limit := factory.describe().max_sessions):
                raise OptionError(
                    f"{factory.name} would play {session_count} players, but it has at most "
                    f"{limit} sessions. Give each player a server of its own, with --player."
                )
        for player, task in self._players.items():
            if player not in copied:
                self._open_seat(player, task)
        for player in copied:
            seat = SelfPlaySeat(player, entries[player].options, self._players[player], self._seats)
            self._seats[player] = self._copies[player] = seat

    def _open_seat(self, player: str, task: Task) -> Seat:
        entry = self._get_entry(player)
        if entry.is_self_play:
            raise OptionError(f"{player}={SELF_PLAY} needs a game that declares its players.")
        replaced = self._seats.pop(player, None)
        if replaced and replaced not in self._get_training_seats():
            replaced.close()
        try:
            seat = Seat.open_for_player(player, entry, self._seed, task, self._run)
        except OptionError as error:
            error.args = (f"{player}: {error}",)
            raise
        self._seats[player] = seat
        self._has_remote_seats |= seat.is_remote
        if self._training_seats is not None:
            seat.set_learning(False)
        return seat

    def _describe_seats(self) -> None:
        """Set the attributes of `Agent`. Those of generated players are not known in advance."""
        agents = [seat.agent for seat in self._seats.values()]
        self.options = {
            f"{player}.{name}": text
            for player, seat in self._seats.items()
            for name, text in seat.options.items()
        }
        self.logs = not agents or any(agent.logs for agent in agents)
        self.logs_on_finish = any(agent.logs_on_finish for agent in agents)
        self.ignores_step_budget = bool(agents) and all(each.ignores_step_budget for each in agents)
        self.transport = "+".join(sorted({agent.transport for agent in agents} - {""}))
        self.footprint = Footprint(sum(agent.footprint.lane_bytes for agent in agents))
        if agents:
            support = min(agent.snapshots for agent in agents)
            self.snapshots = min(support, SnapshotSupport.BETWEEN_EPISODES)

    def _start_episode(self) -> None:
        self._scores = self.score_log.start_episode(self._players)
        if self._copies and self._training_seats is None:
            self._swapped_seats = {}
            for player, copy in self._copies.items():
                copy.start_episode()
                if copy.is_swapped and copy.learner not in self._swapped_seats:
                    self._swapped_seats |= {player: self._seats[copy.learner], copy.learner: copy}

    def _score_turn(self, step: PlayerStep, is_from_game: bool) -> _Request | None:
        """Count a turn, and return the request for its agent unless it ended before it began."""
        (player, task, step_type, reward, _, _, _), timestep = step
        score = self._scores.get(player) or self._scores.setdefault(player, PlayerScore())
        score.total_reward += reward
        score.discounted_return += score.reward_weight * reward
        was_playing = score.is_playing
        score.is_playing = step_type == MID
        score.outcome = None
        if step_type != MID and is_from_game:
            score.outcome = ENDED_TERMINATED if step_type == TERMINATED else ENDED_TRUNCATED
        if was_playing:
            score.steps += 1
            score.reward_weight *= task.discount
            timestep[0][0] = step_type
            timestep[1][0] = reward + score.undelivered_reward
            score.undelivered_reward = 0.0
        elif step_type == MID:
            timestep[0][0] = FIRST
            timestep[1][0] = 0.0
            score.undelivered_reward = reward
        else:
            return None
        seat = self._swapped_seats.get(player) or self._seats.get(player)
        if seat is None or not (was_playing or self._players or _has_same_spaces(seat.task, task)):
            seat = self._open_seat(player, task)
        return player, seat, timestep

    def _decide(self, requests: list[_Request]) -> list[Decision]:
        """Step each request's agent. Those in other processes are stepped concurrently."""
        if len(requests) == 1 or not self._has_remote_seats:
            return [seat.agent.step(ONLY_LANE, timestep) for _, seat, timestep in requests]
        remote_requests = [request for request in requests if request[1].is_remote]
        if len(remote_requests) == len(requests):
            del remote_requests[:1]  # This thread would otherwise only wait.
        futures = {
            player: self._threads.submit(seat.agent.step, ONLY_LANE, timestep)
            for player, seat, timestep in remote_requests
        }
        try:
            decisions = {
                player: seat.agent.step(ONLY_LANE, timestep)
                for player, seat, timestep in requests
                if player not in futures
            }
        except Exception:
            wait(futures.values())  # A session must not be closed while a thread is using it.
            raise
        wait(futures.values())
        decisions |= {player: future.result() for player, future in futures.items()}
        return [decisions[player] for player, _, _ in requests]

    def _record_divergence(self, player: str, decision: Decision) -> bool:
        if decision.diverged:
            self._scores[player].outcome = ENDED_DIVERGED
        return bool(decision.diverged)

    def _collect_metrics(
        self, take_metrics: Callable[[Agent], Mapping[str, Floats]]
    ) -> dict[str, Floats]:
        return {
            f"{player}/{name}": values
            for player, seat in self._seats.items()
            if player not in self._copies
            for name, values in take_metrics(seat.agent).items()
        }


def _has_same_spaces(first: Task, second: Task) -> bool:
    return first is second or (
        first.observation_space == second.observation_space
        and first.action_space == second.action_space
    )
