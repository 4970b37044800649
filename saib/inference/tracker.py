"""Intervals for a stream of iterates, in memory that does not grow with their number.

With m the running mean and S_j = Σ_{i≤j} (θ_i − m), random scaling needs A = Σ S_j². When a new
iterate moves m by δ, every S_j moves by −jδ, so with B = Σ j S_j and c = Σ j²::

    A ← A − 2δB + δ²c,    B ← B − δc.

These sums stay centred. The usual recursion on raw sums cancels when the mean is large.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from saib.base import checks, storage
from saib.base.checks import Array, Indices
from saib.base.errors import SaibError
from saib.base.jit import kernel
from saib.inference.methods import MethodLike
from saib.inference.result import Result
from saib.inference.summary import BLOCKS, Summary, first_wild, refuse_wild

# The rows of a tracker's state. Block means follow, and then the blocks' sums of squares.
_ORIGIN, _MEAN, _A, _B, _MEANS = range(5)
_SQUARES = _MEANS + BLOCKS
_FLOAT = np.dtype(np.float64)
MAX_DIM = 1_000_000
"""A tracker takes 8 kB for each coordinate, so this many take 8 GB."""


class Tracker:
    """Follow a loop of your own, and ask for intervals at any time.

    The average and random scaling are exact. Other methods, joint tests and a burn-in come from
    256 to 512 block means.

    >>> tracker = Tracker(2)
    >>> for theta in np.random.default_rng(0).normal(size=(1000, 2)):
    ...     tracker.update(theta)
    >>> tracker.infer("random_scaling").conf_int().shape
    (2, 2)
    """

    def __init__(self, dim: int, names: Sequence[str | int] | None = None) -> None:
        self.dim = checks.count(dim, "dim")
        if self.dim > MAX_DIM:
            raise SaibError(
                f"dim={self.dim:,} is above the limit of {MAX_DIM:,}. "
                "Track only the coordinates that you need."
            )
        if names is not None and len(names) != self.dim:
            raise SaibError(f"There are {len(names)} names for {self.dim} coordinates.")
        self.names = None if names is None else _plain(names)
        self._clock = np.array([0, 1], dtype=np.int64)  # iterates seen, block length
        self._state: Array = np.zeros((_SQUARES + BLOCKS, self.dim))

    @property
    def nobs(self) -> int:
        """The number of iterates seen."""
        return int(self._clock[0])

    def update(self, theta: Any) -> None:
        """Take one iterate (dim,) or many (k, dim). After a refusal the tracker is unchanged."""
        if (
            type(theta) is np.ndarray
            and theta.dtype is _FLOAT
            and theta.shape == (self.dim,)
            and _absorb(self._clock, self._state, theta.ravel())
        ):
            return
        names = self.names
        if isinstance(theta, pd.DataFrame):
            names = self._names_of(theta)
        rows = checks.floats(theta, "theta")
        if rows.ndim < 2:
            rows = rows.reshape((-1, 1) if self.dim == 1 else (1, -1))
        if rows.shape[1:] != (self.dim,):
            raise SaibError(
                f"theta must have shape ({self.dim},) or (k, {self.dim}), not {np.shape(theta)}."
            )
        if not _absorb(self._clock, self._state, rows.ravel()):
            refuse_wild(rows, self.nobs, names)
        self.names = names

    def _names_of(self, frame: pd.DataFrame) -> list[str | int]:
        names = _plain(frame.columns)
        if self.names not in (None, names):
            raise SaibError(f"The columns {names} differ from this tracker's, {self.names}.")
        return names

    def infer(
        self, method: MethodLike = "auto", burn_in: float | None = None, **options: Any
    ) -> Result:
        """Intervals so far, as from `saib.infer`. A burn-in is rounded up to whole blocks."""
        return Result.of(self.summarise(), method, burn_in, self.names, **options)

    def summarise(self) -> Summary:
        """A copy of what the tracker knows."""
        n, size = self._clock.tolist()
        used, state = -(-n // size), self._state
        return Summary(
            n,
            size,
            origin=state[_ORIGIN].copy(),
            means=state[_MEANS : _MEANS + used].T.copy(),
            squares=state[_SQUARES : _SQUARES + used].T.copy(),
            scaling=state[_A] / max(n, 1) ** 2,
        )

    def save(self, file: storage.File) -> None:
        """Write the tracker to `file`, atomically. `saib.load` opens it."""
        storage.write(file, "tracker", {"names": self.names}, self.to_arrays())

    def to_arrays(self) -> dict[str, Any]:
        """The state, as it is saved."""
        return {"clock": self._clock, "state": self._state}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], names: Any = None) -> Self:
        """The inverse of `to_arrays`. The kernel trusts the state, so it is checked here."""
        state = checks.finite(arrays["state"], "The saved state", (_SQUARES + BLOCKS, None))
        n, size = (checks.count(value, "The saved count", 0) for value in arrays["clock"])
        if size != 1 << (n // BLOCKS).bit_length():
            raise SaibError(f"The saved state is damaged: {n} iterates in blocks of {size}.")
        tracker = cls(state.shape[1], names)
        tracker._clock[:], tracker._state = (n, size), state
        return tracker

    def __repr__(self) -> str:
        return f"Tracker(dim={self.dim}, nobs={self.nobs})"


def _plain(names: Any) -> list[str | int]:
    """Names that JSON gives back unchanged."""
    return [name if isinstance(name, int) else str(name) for name in pd.Index(names).tolist()]


@kernel
def _absorb(clock: Indices, state: Array, values: Array) -> bool:
    """Add iterates, laid end to end. If any value is wild, change nothing and return False."""
    if first_wild(values) >= 0:
        return False
    dim = state.shape[1]
    n, size = clock[0], clock[1]
    block, within = divmod(n, size)
    origin, mean, a, b = state[_ORIGIN], state[_MEAN], state[_A], state[_B]
    iterates = values.reshape((len(values) // dim, dim))
    for t in range(len(iterates)):
        if n == 0:
            for i in range(dim):
                origin[i] = iterates[t, i]
        c = n * (n + 1.0) * (2.0 * n + 1.0) / 6.0  # as an integer this overflows at n = 1,664,511
        n, within = n + 1, within + 1
        share, block_share = 1.0 / n, 1.0 / within
        for i in range(dim):
            move = (iterates[t, i] - origin[i] - mean[i]) * share
            mean[i] += move
            a[i] += move * (move * c - 2.0 * b[i])
            b[i] -= move * c
        for i in range(dim):
            distance = iterates[t, i] - origin[i] - state[_MEANS + block, i]
            state[_MEANS + block, i] += distance * block_share
            state[_SQUARES + block, i] += distance * distance * (1.0 - block_share)
        if within == size:
            block, within = block + 1, 0
            if block == BLOCKS:
                _merge(state, size)
                block, size = BLOCKS // 2, 2 * size
    clock[0], clock[1] = n, size
    return True


@kernel
def _merge(state: Array, size: int) -> None:
    """Merge neighbouring blocks, which empties the second half."""
    means, squares = state[_MEANS:_SQUARES], state[_SQUARES:]
    for block in range(BLOCKS // 2):
        left, right = 2 * block, 2 * block + 1
        for i in range(state.shape[1]):
            gap = means[right, i] - means[left, i]
            squares[block, i] = squares[left, i] + squares[right, i] + gap * gap * size / 2
            means[block, i] = means[left, i] + gap / 2
    means[BLOCKS // 2 :] = 0.0
    squares[BLOCKS // 2 :] = 0.0
