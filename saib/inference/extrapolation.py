"""Richardson–Romberg extrapolation: cancel the bias of a step size with other step sizes.

If the average at step η tends to θ* + aη^s + bη^2s + …, then K runs on the same noise have one
weighted sum that is free of the first K − 1 terms. For s = 1 and steps (h, 2h, 4h) the weights
are (8, −6, 1)/3.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.base.jit import kernel
from saib.inference.summary import Summary


class ExtrapolatedPath(np.ndarray):
    """An (n, dim) array that remembers its chains, so that `infer` can check the bias left.

    A slice, a copy or the result of arithmetic does not remember them.
    """

    gaps: Array | None = None  # (steps, n, dim): each chain less this path
    powers: Array | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain


def halvings(extrapolate: bool | int) -> Array:
    """The multiples of the step that `extrapolate=` asks for, smallest first."""
    if extrapolate is True or extrapolate is np.True_:
        extrapolate = 3
    if extrapolate not in (False, 2, 3):
        raise SaibError(f"extrapolate must be False, True, 2 or 3 (steps), not {extrapolate!r}.")
    return 2.0 ** np.arange(1 - max(int(extrapolate), 1), 1)


def powers_of(steps: Any, order: float) -> Array:
    """The steps, relative to the largest, to the order of the bias."""
    sizes = np.array([checks.positive(step, "Each step") for step in steps])
    if len(set(sizes)) < len(sizes):
        raise SaibError(f"The steps must differ from each other, and are {sizes.tolist()}.")
    return (sizes / sizes.max()) ** checks.positive(order, "order")


def weights(powers: Array) -> Array:
    """The weights that evaluate the chains' interpolating polynomial at step 0."""
    return np.linalg.solve(np.vander(powers, increasing=True).T, np.eye(len(powers))[0])


def combine_paths(paths: Array, powers: Array) -> Array:
    """Extrapolate (steps, n, dim) paths, smallest step first. `paths` is overwritten."""
    if len(paths) == 1:
        return paths[0]
    base = paths[0].copy()
    paths -= base  # so that a coordinate which is the same in every chain stays exactly so
    correction = np.einsum("k,kij->ij", weights(powers), paths)
    paths -= correction
    base += correction
    path = base.view(ExtrapolatedPath)
    path.gaps, path.powers = paths, powers
    return path


def combine_summaries(summaries: Sequence[Summary], powers: Array) -> Summary:
    """Extrapolate the block means of several chains, smallest step first."""
    first = summaries[0]
    gaps = np.array([s.means - first.means + (s.origin - first.origin)[:, None] for s in summaries])
    correction = np.einsum("k,kij->ij", weights(powers), gaps)
    return replace(
        first,
        means=first.means + correction,
        path=None,
        scaling=None,
        chains=gaps - correction,
        powers=powers,
    )


def summarise(path: Array, skipped: int = 0, n: int | None = None) -> Summary:
    """The summary of iterates `skipped` to `n` of a checked path, with its chains if it has any."""
    summary = Summary.of(np.asarray(path)[:n], skipped)
    if not isinstance(path, ExtrapolatedPath) or path.gaps is None:
        return summary
    sums = _block_sums(path.gaps, skipped, summary.n, summary.size)
    return replace(summary, chains=sums / summary.counts, powers=path.powers)


@kernel
def _block_sums(gaps: Array, skipped: int, n: int, size: int) -> Array:
    chains, _, dim = gaps.shape
    sums = np.empty((chains, dim, -(-n // size)))
    for k in range(chains):
        for b in range(sums.shape[2]):
            block = gaps[k, skipped + b * size : skipped + min((b + 1) * size, n)]
            for i in range(dim):
                total = 0.0
                for t in range(len(block)):
                    total += block[t, i]
                sums[k, i, b] = total
    return sums
