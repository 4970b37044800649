"""The losses, as functions of a row's linear predictor u = x'θ, and the gradient step on them.

A row is (x, y, weight). Its gradient is slope · x and its Hessian is curvature · xx'. The quantile
loss has no curvature, so it borrows that of its kink rounded off over a narrow band.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba.extending import register_jitable
from scipy import special

from saib.base import checks
from saib.base.checks import Array, Indices
from saib.base.errors import SaibError
from saib.base.jit import OPTIONS, kernel

NAMES = ("squared", "logistic", "poisson", "huber", "quantile")
_SQUARED, _LOGISTIC, _POISSON, _HUBER, _QUANTILE = range(5)
_LARGEST_LOG = 100.0  # of a Poisson mean, so that sums of squares stay finite
Params = tuple[int, float, float]


@dataclass(frozen=True)
class Loss:
    """`width` is Huber's threshold or half the quantile's band, and 0 until it is chosen."""

    name: str
    quantile: float = 0.5
    width: float = 0.0

    @classmethod
    def of(cls, name: Any, quantile: Any = None, threshold: Any = None) -> Self:
        """The loss that a user's arguments ask for."""
        if not isinstance(name, str) or name not in NAMES:
            raise SaibError(f"Unknown loss {name!r}. Give one of {list(NAMES)}.")
        level = 0.5 if quantile is None else checks.number(quantile, "quantile")
        if not 0 < level < 1:
            raise SaibError(f"quantile must lie strictly between 0 and 1, not {quantile!r}.")
        if level != 0.5 and name != "quantile":
            raise SaibError(f'quantile= is for loss="quantile", not {name!r}.')
        if threshold is not None and name != "huber":
            raise SaibError(f'threshold= is for loss="huber", not {name!r}.')
        width = 0.0 if threshold is None else checks.positive(threshold, "threshold")
        return cls(name, level, width)

    @property
    def params(self) -> Params:
        return NAMES.index(self.name), float(self.quantile), float(self.width)

    @property
    def linked(self) -> bool:
        """Whether u is a log or a logit, and so has no units."""
        return self.name in ("logistic", "poisson")

    def mean(self, u: Array) -> Array:
        """The prediction, on the outcome's scale."""
        if self.name == "poisson":
            with np.errstate(over="ignore"):
                return np.exp(u)
        return special.expit(u) if self.name == "logistic" else u

    def derivatives(self, u: Array, rows: Array) -> Array:
        """Each row's weighted slope and curvature, (2, rows)."""
        return _derivatives(u, rows, self.params)

    def check(self, y: Array, name: str) -> None:
        """Refuse outcomes that the loss is not defined for."""
        if self.name == "poisson" and y.min(initial=0) < 0:
            raise SaibError(
                f"The Poisson loss needs counts of 0 or more, and {name!r} holds {y.min():g}. "
                "Mend or drop those rows, or use another loss."
            )


@register_jitable(forceinline=True, **OPTIONS)
def _row(u: float, y: float, params: Params, rounded: bool) -> tuple[float, float]:
    kind, quantile, width = params
    if kind == _SQUARED:
        return u - y, 1.0
    if kind == _LOGISTIC:
        mean = 1.0 / (1.0 + np.exp(-u))
        return mean - y, mean * (1.0 - mean)
    if kind == _POISSON:
        mean = np.exp(min(u, _LARGEST_LOG))
        return mean - y, mean
    inside, clipped = 1.0 * (abs(u - y) < width), min(max(u - y, -width), width)
    if kind == _HUBER:
        return clipped, inside
    above = 0.5 + 0.5 * clipped / width if rounded else 1.0 * (u > y)
    return above - quantile, 0.5 * inside / width


@kernel
def _derivatives(u: Array, rows: Array, params: Params) -> Array:
    result = np.empty((2, len(u)))
    for t in range(len(u)):
        slope, curvature = _row(u[t], rows[t, -2], params, True)
        result[0, t], result[1, t] = rows[t, -1] * slope, rows[t, -1] * curvature
    return result


def gradient_step(state: Array, row: Array, step: float, params: Params) -> None:
    """The engine's rule. `state` is θ, and then the last row's u, slope and curvature."""
    dim = len(row) - 2
    u = length = 0.0
    for i in range(dim):
        u += state[i] * row[i]
        length += row[i] * row[i]
    slope, curvature = _row(u, row[dim], params, False)
    slope, curvature = row[dim + 1] * slope, row[dim + 1] * curvature
    # No step overshoots its own row, nor moves a log or a logit by more than 1.
    stiffness = curvature * (params[0] != _QUANTILE)
    if params[0] == _LOGISTIC or params[0] == _POISSON:
        stiffness = max(stiffness, abs(slope))
    move = step * slope / max(1.0, step * length * stiffness)
    for i in range(dim):
        state[i] -= move * row[i]
    state[dim], state[dim + 1], state[dim + 2] = u, slope, curvature


def plain_step(
    theta: Array, row: Array, step: float, params: tuple[Params, Array, Indices, Array, Array]
) -> None:
    """The rule with no weight and no safeguard, which copies neither the rows nor the path.

    The clock holds the row's number, and log₂ of the lengths of a block and of a stride. Each
    block adds up its iterates, and each stride leaves its last.
    """
    loss, y, clock, sums, snapshots = params
    t = clock[0]
    clock[0], block, stride, outcome = t + 1, t >> clock[1], t >> clock[2], y[t]
    u = 0.0
    for i in range(len(theta)):
        u += theta[i] * row[i]
    move = step * _row(u, outcome, loss, False)[0]
    for i in range(len(theta)):
        theta[i] -= move * row[i]
        sums[block, i] += theta[i]
    for i in range(len(theta) * ((t + 1) >> clock[2] > stride)):
        snapshots[stride, i] = theta[i]
