"""Averaged SGD as the textbooks give it: one chain, no whitening, and the user's own step."""

from typing import Any

import numpy as np

from saib.base import checks
from saib.base.errors import DivergenceError, SaibError
from saib.engine.loop import RUNAWAY, Chains, chunk_rows, compiled
from saib.engine.steps import Decay, Step
from saib.inference.methods import MethodLike
from saib.inference.result import Result
from saib.inference.tracker import Tracker
from saib.regression.losses import Loss, plain_step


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

    >>> X = np.random.default_rng(0).normal(size=(20_000, 2))
    >>> y = X @ [1, 2] + np.random.default_rng(1).normal(size=20_000)
    >>> sgd(X, y, step=0.01).params.round(1).tolist()
    [1.0, 2.0]
    """
    chosen, schedule = Loss.of(loss, quantile, threshold), Decay.of(step)
    x, outcomes = checks.floats(X, "X"), checks.finite(y, "y")
    if x.ndim != 2 or not x.size or outcomes.shape != (len(x),):
        raise SaibError(
            f"X and y must have shapes (n, d) and (n,), not {x.shape}, {outcomes.shape}."
        )
    if loss == "huber" and threshold is None:
        raise SaibError('loss="huber" needs threshold=, because saib.sgd runs no pilot.')
    if loss == "logistic" and not ((outcomes == 0) | (outcomes == 1)).all():
        raise SaibError("The logistic loss needs y to be 0 or 1. Recode it.")
    chosen.check(outcomes, "y")
    n, dim = x.shape
    bound = RUNAWAY * max(1.0, outcomes.max(), -outcomes.min())
    params = chosen.params, outcomes, np.zeros(1, dtype=np.int64)
    chain = Chains(compiled(plain_step), params, [schedule], np.zeros(dim), bound)
    tracker, size = Tracker(dim, getattr(X, "columns", None)), chunk_rows(2 * dim)
    for first in range(0, n, size):
        rows = np.ascontiguousarray(x[first : first + size])
        (iterates,) = chain.advance(rows)
        if chain.diverged[0]:
            if len(bad := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
                raise SaibError(f"Row {first + bad[0]} of X holds NaN or infinity. Drop it.")
            raise DivergenceError(
                f"SGD with step {schedule} diverged by row {chain.diverged[0]:,}. Lower the step, "
                "rescale the columns, or use saib.fit_arrays, which needs no step."
            )
        tracker.update(iterates)
    return tracker.infer(method, burn_in)
