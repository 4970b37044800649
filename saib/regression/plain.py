"""Averaged SGD as the textbooks give it: one chain, no whitening, and the user's own step."""

from typing import Any

import numpy as np

from saib.base import checks
from saib.base.errors import DivergenceError, SaibError
from saib.engine.loop import RUNAWAY, Chains, chunk_rows, compiled
from saib.engine.steps import Decay, Step
from saib.inference.methods import MethodLike
from saib.inference.result import Result
from saib.inference.summary import BLOCKS, Summary
from saib.regression.losses import Loss, plain_step

_SNAPSHOTS = 2  # log₂ of the iterates in a block that its spread, a diagnostic, is judged from


def sgd(
    X: Any,
    y: Any,
    loss: str = "squared",
    *,
    step: Step,
    method: MethodLike = "auto",
    burn_in: float | None = None,
    quantile: float | None = None,
    threshold: float | None = None,
) -> Result:
    """Intervals from one SGD chain over the rows of X (n, d) and y (n,), in order, from θ = 0.

    No intercept is added. Except for the squared loss, the intervals are for the chain's own
    limit, which the step biases. `saib.fit_arrays` needs no step and removes that bias.
    Every method reads 256 to 512 block means of the path.

    >>> X = np.random.default_rng(0).normal(size=(20_000, 2))
    >>> y = X @ [1, 2] + np.random.default_rng(1).normal(size=20_000)
    >>> sgd(X, y, step=0.01).params.round(1).tolist()
    [1.0, 2.0]
    """
    chosen, schedule = Loss.of(loss, quantile, threshold), Decay.of(step)
    x, outcomes = checks.floats(X, "X"), checks.floats(y, "y")
    if x.ndim != 2 or not x.size or outcomes.shape != (len(x),):
        raise SaibError(
            f"X and y must have shapes (n, d) and (n,), not {x.shape}, {outcomes.shape}."
        )
    if loss == "huber" and threshold is None:
        raise SaibError('loss="huber" needs threshold=, because saib.sgd runs no pilot.')
    if loss == "logistic" and not ((outcomes == 0) | (outcomes == 1)).all():
        raise SaibError("The logistic loss needs y to be 0 or 1. Recode it.")
    if not np.isfinite(largest := np.maximum(outcomes.max(), -outcomes.min())):
        raise SaibError(f"Row {np.isfinite(outcomes).argmin()} of y is not finite. Drop it.")
    chosen.check(outcomes, "y")
    n, dim = x.shape
    shift = (n // BLOCKS).bit_length()
    size, each = 1 << shift, 1 << min(shift, _SNAPSHOTS)
    sums, snapshots = np.zeros((-(-n // size), dim)), np.empty((n * each // size, dim))
    clock = np.array([0, shift, max(shift - _SNAPSHOTS, 0)], dtype=np.int64)
    params = chosen.params, np.ascontiguousarray(outcomes), clock, sums, snapshots
    bound = RUNAWAY * max(1.0, largest)
    chain = Chains(compiled(plain_step), params, [schedule], np.zeros(dim), bound)
    for first in range(0, n, length := chunk_rows(dim // 8 + 1)):
        rows = np.ascontiguousarray(x[first : first + length])
        chain.advance(rows, coords=np.zeros(1, np.int64))
        if chain.diverged[0]:
            if len(bad := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
                raise SaibError(f"Row {first + bad[0]} of X holds NaN or infinity. Drop it.")
            raise DivergenceError(
                f"SGD with step {schedule} diverged by row {chain.diverged[0]:,}. Lower the step, "
                "rescale the columns, or use saib.fit_arrays, which needs no step."
            )
    origin, full = chain.thetas[0], n // size
    means = sums.T / np.minimum(n - size * np.arange(len(sums)), size) - origin[:, None]
    distances = snapshots[: full * each].reshape(full, each, dim) - sums[:full, None] / size
    squares = np.zeros(means.shape)
    squares[:, :full] = np.einsum("bki,bki->ib", distances, distances) * (size / each)
    summary = Summary(n, size, origin, np.ascontiguousarray(means), squares)
    return Result.of(summary, method, burn_in, getattr(X, "columns", None))
