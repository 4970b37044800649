"""Linear stochastic approximation: θ ← θ − η(A(Z)θ − b(Z)), for Z in a finite set."""

from typing import Any

import numpy as np

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.engine.loop import Loop, compiled
from saib.problems.base import Problem, Sampler


class LinearSystem(Problem):
    """Solve Āθ = b̄ from draws of (A, b).

    `A` is (k, d, d) and `b` is (k, d). Draws are independent, with equal `probabilities` unless
    they are given.
    """

    def __init__(self, A: Any, b: Any, probabilities: Any = None) -> None:
        self.b = checks.finite(b, "b", (None, None))
        states, dim = self.b.shape
        self.A = checks.finite(A, "A", (states, dim, dim))
        if probabilities is None:
            probabilities = np.full(states, 1 / states)
        self.probabilities = checks.distributions(probabilities, "probabilities", (states,))
        self.mean_A = np.tensordot(self.probabilities, self.A, 1)
        self.mean_b = self.probabilities @ self.b
        eigenvalues = np.linalg.eigvals(self.mean_A)
        if eigenvalues.real.min() <= 1e-12 * np.abs(eigenvalues).max():
            raise SaibError(
                "−Ā is not Hurwitz: the mean of A has an eigenvalue with real part "
                f"{eigenvalues.real.min():.3g}, and the iterates settle only if all are > 0."
            )
        self.solution = np.linalg.solve(self.mean_A, self.mean_b)

    def sampler(self, rng: np.random.Generator) -> Sampler:
        return lambda count: rng.choice(len(self.b), (count, 1), p=self.probabilities) * 1.0

    def loop(self) -> tuple[Loop, Any]:
        return compiled(_linear_step), (self.A, self.b, np.empty(self.dim))


def _linear_step(theta: Array, sample: Array, step: float, params: Any) -> None:
    A, b, residual = params
    z = int(sample[0])
    for i in range(len(theta)):
        total = -b[z, i]
        for j in range(len(theta)):
            total += A[z, i, j] * theta[j]
        residual[i] = total
    for i in range(len(theta)):
        theta[i] -= step * residual[i]
