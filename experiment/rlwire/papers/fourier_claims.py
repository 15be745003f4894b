"""The claims of the Fourier-basis paper, each tested on the reproduced experiments."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rlwire.papers.claims import Claim, format_markdown_table
from rlwire.papers.fourier_runs import (
    EXPLORING_PVF,
    FOURIER,
    MAX_STEPS,
    NARROW_RBF,
    POLYNOMIAL,
    PVF,
    RBF,
    TUNED_FOURIER,
    UNSCALED_FOURIER,
    MeanWithError,
    RoomValues,
    StudyResults,
    estimate_clustered_mean,
)

_ALL_EPISODES = slice(None)
_EARLY_EPISODES = slice(0, 5)
_LATE_EPISODES = slice(15, 20)


def evaluate_claims(studies: Mapping[str, StudyResults], room_values: RoomValues) -> list[Claim]:
    """Return the paper's claims, followed by claims about variants that are not in the paper."""
    return [
        *_evaluate_acrobot_claims(studies["acrobot"]),
        _compare_lengths("Room: Fourier outperforms PVFs", studies["room"], [PVF]),
        _compare_value_functions(room_values, studies["room"]),
        *_evaluate_mountain_car_claims(studies["mountain-car"]),
        *_evaluate_variant_claims(studies),
    ]


def is_first_always_lower(pairs: Sequence[tuple[MeanWithError, MeanWithError]]) -> bool | None:
    """Return whether the first mean of every pair is lower, by more than two standard errors.

    Returns:
        False if any first mean is higher by that margin, and None if the result is inconclusive.
    """
    is_conclusive = True
    for first, second in pairs:
        margin = 2 * math.hypot(first.standard_error, second.standard_error)
        if first.mean - second.mean > margin:
            return False
        is_conclusive &= second.mean - first.mean > margin
    return True if is_conclusive else None


def format_episode_length_table(studies: Mapping[str, StudyResults]) -> str:
    """Return a Markdown table of each learner's mean episode length and its standard error."""
    header = ["Task", "Basis", "Order", "α", "Episodes 1–20", "Episodes 16–20", "Diverged"]
    rows = [
        [
            task_name,
            basis,
            order,
            f"{step_size:g}",
            study.estimate_episode_length(basis, order, _ALL_EPISODES),
            study.estimate_episode_length(basis, order, _LATE_EPISODES),
            study.diverged_counts[basis, order],
        ]
        for task_name, study in studies.items()
        for basis, order, step_size in study.learners
    ]
    return format_markdown_table(header, rows) + "\n"


def _evaluate_acrobot_claims(study: StudyResults) -> list[Claim]:
    return [
        _compare_lengths("Acrobot: Fourier outperforms RBFs", study, [RBF]),
        _compare_lengths("Acrobot: Fourier outperforms polynomials", study, [POLYNOMIAL]),
        _compare_lengths("Acrobot: Fourier outperforms PVFs", study, [PVF]),
        _compare_lengths(
            "Acrobot: Fourier outperforms polynomials in early episodes",
            study,
            [POLYNOMIAL],
            episodes=_EARLY_EPISODES,
        ),
        _compare_lengths(
            "Acrobot: Fourier outperforms RBFs in late episodes",
            study,
            [RBF],
            episodes=_LATE_EPISODES,
        ),
        _compare_lengths(
            "Acrobot: scaled step sizes outperform unscaled ones", study, [UNSCALED_FOURIER]
        ),
    ]


def _evaluate_mountain_car_claims(study: StudyResults) -> list[Claim]:
    truncated_fraction = np.mean(
        study.episode_lengths[POLYNOMIAL, 3][:, _LATE_EPISODES] == MAX_STEPS
    )
    return [
        _compare_lengths(
            "Mountain car: at order 3, Fourier outperforms RBFs and PVFs",
            study,
            [RBF, PVF],
            orders=[3],
        ),
        _compare_lengths(
            "Mountain car: at order 5, Fourier underperforms RBFs and PVFs in early episodes",
            study,
            [RBF, PVF],
            episodes=_EARLY_EPISODES,
            orders=[5],
            expect_longer=True,
        ),
        _compare_lengths(
            "Mountain car: at order 5, Fourier outperforms RBFs and PVFs in late episodes",
            study,
            [RBF, PVF],
            episodes=_LATE_EPISODES,
            orders=[5],
        ),
        Claim(
            "Mountain car: polynomials do not learn",
            f"{truncated_fraction:.0%} of episodes 16–20 reach the step limit",
            bool(truncated_fraction > 0.5),
        ),
    ]


def _evaluate_variant_claims(studies: Mapping[str, StudyResults]) -> list[Claim]:
    return [
        _compare_lengths(
            "Not in the paper, acrobot: Fourier outperforms narrower RBFs",
            studies["acrobot"],
            [NARROW_RBF],
        ),
        _compare_lengths(
            "Not in the paper, acrobot: Fourier outperforms PVFs from exploring starts",
            studies["acrobot"],
            [EXPLORING_PVF],
        ),
        _compare_lengths(
            "Not in the paper, room: at γ = 1 with α tuned, Fourier outperforms PVFs",
            studies["room-undiscounted"],
            [PVF],
        ),
        _compare_lengths(
            "Not in the paper, mountain car: with α tuned, Fourier outperforms RBFs and PVFs",
            studies["mountain-car"],
            [RBF, PVF],
            basis=TUNED_FOURIER,
        ),
    ]


def _compare_lengths(
    statement: str,
    study: StudyResults,
    baselines: Sequence[str],
    *,
    basis: str = FOURIER,
    episodes: slice = _ALL_EPISODES,
    orders: Sequence[int] = (),
    expect_longer: bool = False,
) -> Claim:
    """Test the claim that `basis` has shorter episodes than every baseline, at every order.

    Args:
        statement: The claim's text.
        study: The results of one task.
        baselines: The bases to compare with.
        basis: The basis that the claim is about.
        episodes: The episodes to average.
        orders: The default is every order at which all of these bases ran.
        expect_longer: Test the opposite claim, that `basis` has longer episodes.
    """
    descriptions = []
    pairs = []
    for order in orders or study.list_orders(basis, *baselines):
        length = study.estimate_episode_length(basis, order, episodes)
        baseline_lengths = [
            study.estimate_episode_length(baseline, order, episodes) for baseline in baselines
        ]
        for baseline_length in baseline_lengths:
            pairs.append((baseline_length, length) if expect_longer else (length, baseline_length))
        baseline_text = " and ".join(map(str, baseline_lengths))
        descriptions.append(f"order {order}: {length} against {baseline_text}")
    measurement = "; ".join(descriptions)
    if episodes != _ALL_EPISODES:
        measurement += f" (episodes {episodes.start + 1}–{episodes.stop})"
    return Claim(statement, measurement, is_first_always_lower(pairs))


def _compare_value_functions(values: RoomValues, room: StudyResults) -> Claim:
    def estimate_correlation(basis: str) -> MeanWithError:
        optimal = values.optimal[values.is_nonterminal]
        learned = values.learned[basis][:, values.is_nonterminal]
        correlations = np.corrcoef(optimal, learned)[0, 1:]
        return estimate_clustered_mean(correlations, room.episode_lengths[basis, room.max_order])

    fourier = estimate_correlation(FOURIER)
    pvf = estimate_correlation(PVF)
    return Claim(
        "Room: PVFs approximate the value function better than Fourier does",
        f"correlation with the optimal values: {pvf.mean:.2f} against {fourier.mean:.2f}",
        is_first_always_lower([(fourier, pvf)]),
    )
