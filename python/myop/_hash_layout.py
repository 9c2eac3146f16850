"""What the hash grid's layer and the drop-in for tiny-cuda-nn share."""

import warnings

from myop._library import operator
from myop.reference._interpolate import hash_levels

_hash_rows = operator("_hash_rows")

# The levels, the logarithm of a level's most rows, the first resolution, and the factor to the next.
Layout = tuple[int, int, int, float]


def table_rows(layout: Layout, dims: int) -> int:
    try:
        return _hash_rows(*layout, dims)
    except RuntimeError as error:
        raise ValueError(str(error).removeprefix("myop::hash_encode: ")) from None


def _was_hashed(resolution: int, rows: int, dims: int) -> bool:
    """Before version 2.0, tiny-cuda-nn counted a level's vertices in 32 bits."""
    return any(resolution**power % 2**32 > rows for power in range(1, dims + 1))


def warn_of_unhashed_levels(layout: Layout, dims: int, key: str) -> None:
    levels = [
        level
        for level, (_, resolution, rows) in enumerate(hash_levels(*layout, dims))
        if resolution**dims > rows and not _was_hashed(resolution, rows, dims)
    ]
    if levels:
        warnings.warn(
            f"{key}: tiny-cuda-nn before 2.0 did not hash levels {levels} of this grid. If such a version "
            "trained it, those levels give other features here, as they do in 2.0.",
            stacklevel=2,
        )
