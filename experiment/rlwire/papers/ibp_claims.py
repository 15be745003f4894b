"""The claims of the IBP-V paper, each tested on the reproduced experiments.

In every test, η is the mean over runs.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rlwire.glue.arrays import Floats
from rlwire.papers.claims import Claim
from rlwire.papers.ibp_runs import (
    CHECKPOINT_COUNT,
    DISCOUNTS,
    FEATURE_PERIOD,
    ONLINE_STEP_COUNT,
    EtaCurves,
    OnlineResults,
    compute_remaining_error,
)

_HIGH_DISCOUNTS = DISCOUNTS[1:]
_CHECKPOINTS_PER_FEATURE = CHECKPOINT_COUNT * FEATURE_PERIOD // ONLINE_STEP_COUNT


def evaluate_two_state_claims() -> Iterator[Claim]:
    """Test the claims that can be computed exactly on a two-state cycle."""
    discount = 0.8
    worst_angle = math.asin(discount) / 2
    angles = np.append(np.linspace(0, math.pi, 60), worst_angle)
    all_rewards = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    max_rho = max(
        compute_remaining_error(rewards, discount, "residual-gradient", use_v_bebf=True)
        for rewards in all_rewards
    )
    yield Claim(
        "One exact V-BEBF removes all error",
        f"two states: ρ is at most {round(max_rho, 12):g}, to 12 decimals",
        max_rho < 1e-12,
    )
    max_rho = max(
        compute_remaining_error(rewards, discount, "residual-gradient") for rewards in all_rewards
    )
    yield Claim(
        "A BEBF leaves at most γ² of the Bellman error, and this bound is tight (Figure 1)",
        f"γ = {discount}: ρ is at most {max_rho:.4f}",
        math.isclose(max_rho, discount**2),
    )
    rho = compute_remaining_error(np.array([1, 0]), 0.5, np.diag([1, 4]))
    yield Claim(
        "ρ ≤ γ² for any positive definite K (Proposition 1)",
        f"γ = 0.5, r = (1, 0), K = diag(1, 4): ρ = {rho:.2f}",
        rho <= 0.5**2,
    )


def evaluate_batch_claims(curves: EtaCurves) -> Iterator[Claim]:
    """Test the claims about Figure 2."""
    ibp_v = _compute_mean_etas(curves, "IBP-V")
    ibp_b = _compute_mean_etas(curves, "IBP-B")
    random_projection = _compute_mean_etas(curves, "RFP")
    yield Claim(
        "Batch: IBP-V and IBP-B outperform random projection",
        f"the final η is {_format_range(ibp_v)} and {_format_range(ibp_b)}, "
        f"against {_format_range(random_projection)}",
        bool((np.maximum(ibp_v, ibp_b) < random_projection).all()),
    )
    ratios = (ibp_b / ibp_v)[:, 1:]
    yield Claim(
        "Batch: IBP-V is far better than IBP-B as γ approaches 1 (test: 4 times, at γ ≥ 0.99)",
        f"IBP-B's final η is {_format_range(ratios)} times as high",
        bool(ratios.min() >= 4),
    )
    ratios = (ibp_b / ibp_v)[:, 0]
    yield Claim(
        "Batch: IBP-V and IBP-B are similar at a smaller γ (test: within 1.5 times, at γ = 0.9)",
        f"IBP-B's final η is {_format_range(ratios)} times as high",
        _is_within_factor(ratios, 1.5),
    )
    yield Claim(
        "Batch: at γ = 0.999, BEBFs reduce the error very slowly (test: η stays above 0.2)",
        f"IBP-B's final η is {_format_range(ibp_b[:, -1])}",
        bool(ibp_b[:, -1].min() > 0.2),
    )
    yield Claim(
        "Batch: N = B = √(5M) is sufficient (test: the final η is below 0.1)",
        f"IBP-V's final η is {_format_range(ibp_v)}",
        bool(ibp_v.max() < 0.1),
    )


def evaluate_online_claims(online: OnlineResults) -> Iterator[Claim]:
    """Test the claims about Figure 3."""
    curves, is_diverged = online
    yield Claim(
        "Online: a step size of 0.05 is stable on the binary features",
        f"{is_diverged.sum():,} of {len(is_diverged):,} runs of IBP-V and TD diverge; "
        "the rows below divide the features by √M",
        not is_diverged.any(),
    )
    checkpoint = 2 * _CHECKPOINTS_PER_FEATURE
    at_second_feature = _compute_mean_etas(curves, "IBP-V", checkpoint)
    decrease_before = _compute_mean_etas(curves, "IBP-V", checkpoint - 2) - at_second_feature
    decrease_after = at_second_feature - _compute_mean_etas(curves, "IBP-V", checkpoint + 2)
    yield Claim(
        "Online: the error decreases sharply after each new feature",
        f"η decreases by {_format_range(decrease_after)} in the 1,000 steps after the second "
        f"feature, and by {_format_range(decrease_before)} in the 1,000 steps before it",
        bool((decrease_after > decrease_before).all()),
    )
    corrected = _compute_max_decreases(curves, "IBP-V-cor")
    uncorrected = _compute_max_decreases(curves, "IBP-V")
    yield Claim(
        "Online: the correction smooths those decreases",
        "the largest decrease between checkpoints is "
        f"{_format_range(corrected / uncorrected)} of IBP-V's",
        bool((corrected < uncorrected).all()),
    )
    checkpoint = 4 * _CHECKPOINTS_PER_FEATURE
    removed_by_v_bebfs = 1 - _compute_mean_etas(curves, "IBP-V", checkpoint, _HIGH_DISCOUNTS)
    removed_by_bebfs = 1 - _compute_mean_etas(curves, "IBP-B", checkpoint, _HIGH_DISCOUNTS)
    ratios = removed_by_v_bebfs / removed_by_bebfs
    yield Claim(
        "Online: as γ approaches 1, the first V-BEBFs remove far more error than BEBFs "
        "(test: 1.5 times)",
        f"at γ ≥ 0.99, three V-BEBFs remove {_format_range(ratios)} times as much of η",
        bool(ratios.min() >= 1.5),
    )
    ratios = _compute_mean_etas(curves, "IBP-V") / _compute_mean_etas(curves, "TD")
    ratios_to_fast_td = _compute_mean_etas(curves, "IBP-V") / _compute_mean_etas(curves, "TD, 5α")
    yield Claim(
        "Online: IBP-V outperforms TD after a few features",
        f"its final η is {_format_range(ratios)} of TD's; "
        f"against TD with 5 times the step size, {_format_range(ratios_to_fast_td)}",
        bool(ratios.max() < 1),
    )
    ratios = _compute_mean_etas(curves, "IBP-V-sps") / _compute_mean_etas(curves, "TD")
    yield Claim(
        "Online: IBP-V with B = M/2 is similar to TD (test: within 2 times)",
        f"its final η is {_format_range(ratios)} of TD's",
        _is_within_factor(ratios, 2),
    )


def _compute_mean_etas(
    curves: EtaCurves, method: str, point_index: int = -1, discounts: Sequence[float] = DISCOUNTS
) -> Floats:
    """Return the mean η at one point of the curves, with a row for each M and a column per γ."""
    means = [
        etas[method][:, point_index].mean()
        for setting, etas in curves.items()
        if setting.discount in discounts
    ]
    return np.reshape(means, (-1, len(discounts)))


def _compute_max_decreases(curves: EtaCurves, method: str) -> Floats:
    """Return, for each setting, the largest decrease of η between consecutive checkpoints."""
    return np.array([-np.diff(etas[method].mean(axis=0)).min() for etas in curves.values()])


def _is_within_factor(ratios: Floats, factor: float) -> bool:
    return bool((np.abs(np.log(ratios)) <= math.log(factor)).all())


def _format_range(values: Floats) -> str:
    """Return "MIN to MAX", each rounded to two significant digits."""
    return " to ".join(f"{float(f'{value:.2g}'):g}" for value in (values.min(), values.max()))
