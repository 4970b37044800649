"""The joint confidence region of several linear combinations.

Their covariance comes from the method's variances alone, by polarisation:
4 Cov(x, y) = Var(x + y) − Var(x − y).
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from saib.base.checks import Array
from saib.base.errors import SaibError, warn
from saib.inference import diagnostics, methods
from saib.inference.pivots import Pivot, Student
from saib.inference.summary import Summary

MOST_RESTRICTIONS = 200
TERMS_PER_RESTRICTION = 4


class Region(NamedTuple):
    """The Wald statistic at q is the squared length of root⁻¹ (centre − q)."""

    centre: Array
    root: Array
    pivot: Pivot


def region(summary: Summary, estimator: methods.Method, matrix: Array) -> Region:
    """The region for `matrix @ θ`, or a refusal if the path cannot support one."""
    count = len(matrix)
    terms = summary.series[0].shape[1]
    most = min(terms // TERMS_PER_RESTRICTION, MOST_RESTRICTIONS)
    if count > most:
        raise SaibError(
            f"{count} restrictions are too many: {terms:,} iterates or blocks support {most}. "
            "Test fewer at once."
        )
    lengths = np.abs(matrix).max(axis=1, keepdims=True)
    if (rank := np.linalg.matrix_rank(matrix / np.where(lengths > 0, lengths, 1))) < count:
        raise SaibError(f"R has {count} rows but rank {rank}. Drop the redundant restrictions.")
    summary = summary.transform(matrix)
    spread = estimator(summary)
    health = diagnostics.examine(summary)
    variance, flags = health.judge(spread)
    if np.isnan(variance).any():
        raise SaibError(
            f"Row {np.isnan(variance).argmax()} of R has no interval: the path is constant there, "
            "or its variance estimate is negative. Drop it, or use another method."
        )
    pivot = spread.pivot
    adaptive = getattr(estimator, "func", None) is methods.cosine and np.isinf(spread.memory)
    if isinstance(pivot, Student) and np.isfinite(pivot.dof).all():
        pivot = Student(round(1 / np.mean(1 / pivot.dof), 9))  # the rows' harmonic mean
        if adaptive and count > 1 and pivot.dof < 2 * count:
            return region(summary, methods.random_scaling, np.eye(count))
        if pivot.dof < count:
            raise SaibError(
                f"{count} restrictions are too many for {pivot.dof:g} degrees of freedom. "
                'Test fewer at once, run for longer, or use method="random_scaling".'
            )
        if adaptive and count > 1:
            # Each row has its own variance, but correlations need common coefficients.
            estimator = partial(methods.cosine, dof=int(pivot.dof))
    # A joint test reads about as many of the lowest frequencies as it has restrictions.
    if flags.any() or 2 * np.pi * health.relaxation.max() * (count - 1) > summary.n:
        warn(
            f"This joint region may be too small: the run is too short for {count} restrictions, "
            "or linear_combination(R) has a warning. Test fewer at once, or run for longer."
        )
    scale = np.sqrt(variance)
    correlation = _correlation(summary.transform(np.diag(1 / scale)), estimator)
    if not np.linalg.eigvalsh(correlation)[0] > 1e-12:
        raise SaibError(
            "The covariance estimate of Rθ is singular or indefinite: its coordinates move "
            "together, or the method has too few batches. Test fewer restrictions, or use "
            'method="random_scaling".'
        )
    root = scale[:, None] * np.linalg.cholesky(correlation) / np.sqrt(summary.n)
    return Region(summary.average, root, pivot)


def _correlation(summary: Summary, estimator: methods.Method) -> Array:
    summary = replace(summary, scaling=None)  # exact variances must not mix with those of blocks
    identity = np.eye(len(summary.origin))
    covariance = np.diag(estimator(summary).variance)
    for i in range(1, len(identity)):
        sums = estimator(summary.transform(identity[:i] + identity[i])).variance
        differences = estimator(summary.transform(identity[:i] - identity[i])).variance
        covariance[i, :i] = covariance[:i, i] = (sums - differences) / 4
    scale = np.sqrt(np.abs(np.diag(covariance)))
    return covariance / np.outer(scale, scale)
