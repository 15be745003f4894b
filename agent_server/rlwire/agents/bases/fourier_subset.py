"""A subset of a Fourier basis, chosen by the coefficients of its features."""

from collections.abc import Sequence

from rlwire.agents.bases.scaling import scale_input
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.numerics.arithmetic import compute_exp_i_pi
from rlwire.glue.numerics.binding import vector_step_kernel


def find_feature_indices(
    requested: Sequence[tuple[int, ...]], available: Ints, description: str
) -> list[int]:
    """Return the index in `available` of each of the `requested` rows.

    Args:
        requested: The option `coefficients`.
        available: The coefficients of the whole basis.
        description: The options that define that basis, for error messages.
    """
    index_by_row = {tuple(row): index for index, row in enumerate(available.tolist())}
    indices: dict[int, None] = {}
    for row in requested:
        if len(row) != available.shape[1]:
            raise OptionError(
                f"coefficients has the row {list(row)!s:.80}, expected one integer for each of the "
                f"{available.shape[1]} axes."
            )
        if row not in index_by_row:
            raise OptionError(
                f"coefficients has the row {list(row)!s:.80}, which is not in the basis with "
                f"{description}. Set those options to a basis that contains it."
            )
        if index_by_row[row] in indices:
            raise OptionError(f"coefficients has the row {list(row)!s:.80} twice, expected once.")
        indices[index_by_row[row]] = None
    return list(indices)


@vector_step_kernel
def fill_subset(
    lanes: Ints,
    rows: Floats,
    scaling: Floats,
    coefficients: Ints,
    is_complete: bool,
    powers: Array,
    features: Array,
) -> None:
    """Compute each feature from its own coefficients, since a subset shares few products.

    `powers` is a complex buffer for exp(iπcx), with a row for each axis and a column for each c.
    """
    for i in range(len(lanes)):
        for axis in range(len(powers)):
            phasor = compute_exp_i_pi(scale_input(rows[i, axis], scaling, axis))
            powers[axis, 0] = 1
            for frequency in range(1, powers.shape[1]):
                powers[axis, frequency] = powers[axis, frequency - 1] * phasor
        for j in range(len(coefficients)):
            product = 1 + 0j
            is_sine = False
            for axis in range(len(powers)):
                coefficient = coefficients[j, axis]
                power = powers[axis, abs(coefficient)]
                if is_complete:
                    product *= power.imag if coefficient < 0 else power.real
                else:
                    product *= power
                    is_sine |= coefficient < 0
            features[i, 0, j] = product.imag if is_sine else product.real
