"""Each player's steps and return in each episode of a game."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rlwire.glue.loop.events import Episodes, Event, PlayerEpisode


@dataclass(slots=True)
class PlayerScore:
    """A player's counters in one episode.

    Attributes:
        steps: The number of its actions.
        total_reward: The sum of its rewards.
        discounted_return: That sum, discounted by its own steps.
        reward_weight: The discount of its next reward.
        undelivered_reward: What it received before its first turn, and gets with its second.
        is_playing: Whether its agent has an episode in progress.
        outcome: How the game ended its episode. None means as the whole episode ended.
    """

    steps: int = 0
    total_reward: float = 0.0
    discounted_return: float = 0.0
    reward_weight: float = 1.0
    undelivered_reward: float = 0.0
    is_playing: bool = False
    outcome: int | None = None


class ScoreLog:
    """The scores of the episodes that have started, but whose rows have not been reported."""

    def __init__(self) -> None:
        self._episodes: deque[dict[str, PlayerScore]] = deque()

    def start_episode(self, players: Iterable[str]) -> dict[str, PlayerScore]:
        """Return the scores of a new episode. The caller adds any further player."""
        scores = {player: PlayerScore() for player in players}
        self._episodes.append(scores)
        return scores

    def add_player_rows(self, events: Iterable[Event]) -> Iterator[Event]:
        """Yield `events`, with the players' rows in each `Episodes`.

        The return of a whole episode becomes that of the first player, since a total over the
        players of a zero-sum game would always be 0.
        """
        for event in events:
            yield self._complete_event(event) if isinstance(event, Episodes) else event

    def _complete_event(self, event: Episodes) -> Episodes:
        rows = event.rows.copy()
        player_rows = []
        first_scores = []
        for index, outcome in enumerate(rows["outcome"].tolist()):
            scores = self._episodes.popleft()
            first_scores.append(next(iter(scores.values())))
            player_rows += [
                PlayerEpisode(
                    index,
                    player,
                    score.steps,
                    score.total_reward,
                    outcome if score.outcome is None else score.outcome,
                )
                for player, score in scores.items()
            ]
        rows["return"] = [score.total_reward for score in first_scores]
        rows["discounted_return"] = [score.discounted_return for score in first_scores]
        return replace(event, rows=rows, players=player_rows)
