"""A path, reduced to at most 512 blocks per coordinate.

Blocks have a length that is a power of two, and the last may be incomplete. A stored path and a
tracker that saw the same iterates have the same blocks. All values are kept as distances from
an origin on the path, so a shift of 10⁸ costs no precision.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.base.jit import brief, kernel

BLOCKS = 512
FEWEST = 10
"""The fewest iterates that an interval is given for."""
LARGEST = 1e100
"""Larger iterates are refused, because their sums of squares could overflow."""


@dataclass(frozen=True)
class Summary:
    """What the interval methods know of a path. Rows are coordinates."""

    n: int
    size: int  # iterates in a full block
    origin: Array  # (dim,)
    means: Array  # (dim, blocks), less the origin
    squares: Array  # (dim, blocks), about each block's mean; 0 where they are not known
    path: Array | None = None  # (dim, n), less the origin, where it was stored
    scaling: Array | None = None  # (dim,), a tracker's exact random scaling V; NaN if not known
    chains: Array | None = None  # (steps, dim, blocks), each chain's means less the extrapolated
    powers: Array | None = None  # (steps,), their step sizes to the order of the bias, rising
    sandwich: Array | None = None  # (dim, any), a square root of the plug-in covariance
    skipped: int = 0  # iterates dropped from the start
    slowest: float = 0.0  # a relaxation time that the dropped transient showed

    @classmethod
    def of(cls, path: Array, skipped: int = 0) -> Self:
        """Summarise a checked (n, dim) path from iterate `skipped` on."""
        path = path[skipped:]
        size = 1 << (len(path) // BLOCKS).bit_length()
        origin = path[-1].copy()
        rows = np.subtract(path.T, origin[:, None], order="C")
        return cls(len(path), size, origin, *_blocks(rows, size), rows, skipped=skipped)

    @property
    def counts(self) -> Array:
        """The number of iterates in each block."""
        return np.minimum(self.n - self.size * np.arange(self.means.shape[1]), self.size) * 1.0

    @property
    def offset(self) -> Array:
        """The average less the origin."""
        return _average(np.ascontiguousarray(self.means), self.size, self.n)

    @property
    def average(self) -> Array:
        return self.origin + self.offset

    @property
    def full(self) -> Array:
        """The means of the full blocks."""
        return np.ascontiguousarray(self.means[:, : self.n // self.size])

    @cached_property
    def series(self) -> tuple[Array, int]:
        """The finest series at hand, centred, and the number of iterates in each of its terms."""
        if self.path is not None:
            return self.path - self.offset[:, None], 1
        return self.full - self.offset[:, None], self.size

    def cut(self, first: int, last: int | None = None) -> Self:
        """The summary of blocks `first` to `last`, as in a slice."""
        start = first * self.size
        stop = self.n if last is None else min(last * self.size, self.n)
        if stop - start == self.n:
            return self
        return replace(
            self,
            n=stop - start,
            means=self.means[:, first:last],
            squares=self.squares[:, first:last],
            path=None if self.path is None else self.path[:, start:stop],
            scaling=None,
            chains=None if self.chains is None else self.chains[:, :, first:last],
            skipped=self.skipped + start,
        )

    def after(self, burn_in: Any) -> Self:
        """Drop the first `burn_in` iterates, rounded up to whole blocks."""
        blocks = -(-dropped(burn_in, self.n) // self.size)
        if self.n // self.size - blocks < FEWEST:
            raise SaibError(
                f"burn_in={burn_in} leaves fewer than {FEWEST} of the tracker's blocks of "
                f"{self.size:,} iterates. Lower it, or run for longer."
            )
        return self.cut(blocks)

    def transform(self, matrix: Array, shift: Array | float = 0.0) -> Self:
        """The summary of the path `matrix @ θ + shift`."""
        path = None if self.path is None else matrix @ self.path
        # Sums of squares carry over only to a row that rescales a single coordinate.
        single = np.count_nonzero(matrix, axis=1) == 1
        gains = matrix**2 * single[:, None]
        scaling = None if self.scaling is None else self.scaling[gains.argmax(axis=1)]
        return replace(
            self,
            origin=matrix @ self.origin + shift,
            means=matrix @ self.means,
            squares=gains @ self.squares if path is None else _blocks(path, self.size)[1],
            path=path,
            scaling=None if scaling is None else np.where(single, gains.max(1) * scaling, np.nan),
            chains=None if self.chains is None else matrix @ self.chains,
            sandwich=None if self.sandwich is None else matrix @ self.sandwich,
        )


def dropped(burn_in: Any, n: int) -> int:
    """The number of iterates to drop, given as a count or as a share below 1."""
    skip = checks.portion(burn_in, "burn_in", n)
    if n - skip < FEWEST:
        left = f"burn_in={skip:,} leaves {max(n - skip, 0)} of {n:,}" if skip else f"there are {n}"
        raise SaibError(
            f"An interval needs at least {FEWEST} iterates, and {left}. "
            f"Run for longer{' or lower burn_in' if skip else ''}."
        )
    return skip


def refuse_wild(iterates: Array, seen: int = 0, names: Any = None) -> None:
    """Refuse NaN, infinity and near-overflow in (k, dim) iterates that follow `seen` others."""
    at = first_wild(np.ravel(iterates))
    if at >= 0:
        row, column = divmod(at, iterates.shape[1])
        name = column if names is None else names[column]
        raise SaibError(
            f"Iterate {seen + row + 1} (row {row} of those given, counting from 0) is "
            f"{iterates[row, column]:g} in coordinate {name}. "
            f"Iterates must be finite and below {LARGEST:g} in size. If the run diverged, "
            "lower its step."
        )


@kernel
def first_wild(values: Array) -> int:
    """The index of the first value that is NaN or beyond `LARGEST`, or -1."""
    tame = 0
    for i in range(len(values)):  # with no early exit this pass is vector code
        tame += abs(values[i]) <= LARGEST
    if tame < len(values):
        for i in range(len(values)):
            if not abs(values[i]) <= LARGEST:
                return i
    return -1


@brief
def _average(means: Array, size: int, n: int) -> Array:
    totals = np.zeros(len(means))
    for i in range(len(means)):
        for b in range(means.shape[1]):
            totals[i] += means[i, b] * min(size, n - b * size)
    return totals / n


@kernel
def _blocks(rows: Array, size: int) -> tuple[Array, Array]:
    dim, n = rows.shape
    means = np.empty((dim, -(-n // size)))
    squares = np.empty_like(means)
    for i in range(dim):
        for b in range(means.shape[1]):
            block = rows[i, b * size : (b + 1) * size]
            total = square = 0.0
            for t in range(len(block)):
                distance = block[t] - block[0]
                total += distance
                square += distance * distance
            means[i, b] = block[0] + total / len(block)
            squares[i, b] = square - total * total / len(block)
    return means, squares
