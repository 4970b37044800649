"""Exact second moments of linear stochastic approximation with a constant step.

With G(z) = I − ηA(z) and ε(z) = A(z)θ* − b(z), the error obeys e ← G(Z)e − ηε(Z). So the moments
m(w) = E[e; Z = w] and S(w) = E[ee'; Z = w] of the stationary law solve linear equations, and so
does the sum of the autocovariances. States with the same law of the next state enter those only
through their total, and are pooled. Independent draws make a single pool.
"""

import numpy as np
from scipy import linalg

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.problems import LinearRegression, LinearSystem, Problem

MAX_UNKNOWNS = 4096
"""The largest dense system solved: dim², times the distinct rows of a transition matrix."""


def stability_limit(problem: Problem) -> float:
    """The constant step from which the iterates of a linear problem have infinite variance.

    Examples
    --------
    >>> stability_limit(LinearRegression(8))
    0.2
    """
    limit = _linear(problem).step_limit
    if limit is None:
        raise SaibError(f"{problem!r} is too large for an exact stability limit.")
    return limit


def stationary_covariance(problem: Problem, step: float) -> Array:
    """The covariance of one iterate under the stationary law, about its own mean.

    `problem` is `LinearRegression`, or a `LinearSystem` with independent or Markov draws. A step
    at which the variance is infinite is refused.

    Examples
    --------
    >>> stationary_covariance(LinearRegression(1), step=0.5)
    array([[1.]])
    """
    return _covariances(problem, step)[0]


def long_run_covariance(problem: Problem, step: float) -> Array:
    """The limit of n times the covariance of the average of n iterates.

    It is the sum of the autocovariances at all lags. The arguments are those of
    `stationary_covariance`.

    Examples
    --------
    >>> long_run_covariance(LinearRegression(1), step=0.5)
    array([[3.]])
    """
    return _covariances(problem, step)[1]


def _linear(problem: Problem) -> LinearRegression | LinearSystem:
    if not isinstance(problem, LinearRegression | LinearSystem):
        raise SaibError(
            f"Exact second moments need a LinearSystem or LinearRegression, not {problem!r}. "
            "Estimate them with saib.ensemble."
        )
    return problem


def _covariances(problem: Problem, step: float) -> tuple[Array, Array]:
    problem, step = _linear(problem), checks.positive(step, "step")
    if isinstance(problem, LinearSystem):
        return _system_covariances(problem, step)
    if step >= problem.step_limit:
        raise _unstable(problem, step)
    scaled = np.eye(problem.dim) / (2 - step * (problem.dim + 2))
    return step * scaled, (2 - step) * scaled


def _unstable(problem: Problem, step: float) -> SaibError:
    return SaibError(
        f"At step {step:g} the iterates of {problem!r} have infinite variance. "
        "Use a step below theory.stability_limit(problem)."
    )


def _system_covariances(problem: LinearSystem, step: float) -> tuple[Array, Array]:
    if step * np.linalg.eigvals(problem.mean_A).real.min() < 1e-10:
        raise SaibError(f"At step {step:g}, I − ηĀ is lost in rounding. Use a larger step.")
    chain, dim = _Pools(problem), problem.dim
    G, law = np.eye(dim) - step * problem.A, problem.probabilities[:, None]
    second = chain.factorise(G, G)
    # The second-moment map is stable exactly when it sums a positive definite source to another.
    probe = chain.solve(second, law * np.eye(dim).ravel()).reshape(-1, dim, dim)
    if not np.isfinite(probe).all() or np.linalg.eigvalsh(probe).min() <= 0:
        raise _unstable(problem, step)

    first = chain.factorise(G, np.ones((len(G), 1, 1)))
    kick = step * (problem.b - problem.A @ problem.solution)
    means = chain.solve(first, law * kick)
    # From here on the error is measured from the stationary mean, which Markov draws bias.
    bias = means.sum(axis=0)
    kick -= step * problem.A @ bias
    means -= chain.members @ law * bias
    cross = _outer(np.einsum("wij,wj->wi", G, chain.rows.T @ means), kick)
    source = cross + cross.transpose(0, 2, 1) + _outer(law * kick, kick)
    squares = chain.solve(second, source.reshape(len(G), -1)).reshape(-1, dim, dim)

    # The error at time 0 also foretells later states, and through them later kicks.
    pooled = chain.members @ chain.rows.T
    visits = linalg.solve(np.eye(len(pooled)) - pooled + chain.members @ law, means)
    ahead = squares + np.tensordot(chain.members, _outer(kick, chain.rows.T @ visits), 1)
    lagged = linalg.lu_solve(first, ahead.reshape(-1, dim)).reshape(-1, dim, dim).sum(axis=0)
    stationary = (squares + squares.transpose(0, 2, 1)).sum(axis=0) / 2
    return stationary, lagged + lagged.T - stationary


def _outer(left: Array, right: Array) -> Array:
    return left[:, :, None] * right[:, None, :]


class _Pools:
    """A problem's states, pooled by the law of the next state."""

    def __init__(self, problem: LinearSystem) -> None:
        transition = getattr(problem, "transition", None)
        if transition is None:
            self.rows, pool = problem.probabilities[None], np.zeros(len(problem.b), dtype=int)
        else:
            self.rows, pool = np.unique(transition, axis=0, return_inverse=True)
        self.members = pool == np.arange(len(self.rows))[:, None]  # (pools, states)
        if (unknowns := len(self.rows) * problem.dim**2) > MAX_UNKNOWNS:
            raise SaibError(
                f"The covariance of {problem!r} has {unknowns:,} unknowns, and the limit is "
                f"{MAX_UNKNOWNS:,}. Estimate it with saib.ensemble."
            )

    def factorise(self, left: Array, right: Array) -> tuple[Array, Array]:
        """The LU factors of I − M, where M takes a step of the chain and X to left·X·right'."""
        blocks = [
            np.einsum("pw,wij,wkl->ikpjl", self.rows[:, own], left[own], right[own], optimize=True)
            for own in self.members
        ]
        size = len(self.rows) * left.shape[1] * right.shape[1]
        factors, pivots, _ = linalg.lapack.dgetrf(np.eye(size) - np.reshape(blocks, (size, size)))
        return factors, pivots

    def solve(self, factors: tuple[Array, Array], source: Array) -> Array:
        """The fixed point of X ← M X + source, with a row for each pool. `source` is by state."""
        pooled = self.members @ source
        solved = linalg.lu_solve(factors, pooled.ravel(), check_finite=False)
        return np.asarray(solved).reshape(pooled.shape)
