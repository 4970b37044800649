"""Newton's method on the few rows that are held in memory, and what is decided from the first."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from saib.base.checks import Array
from saib.base.jit import kernel
from saib.regression.losses import Loss

RIDGE = 1e-6
"""The weight, in rows, of a pull that keeps a coefficient finite while no row determines it."""
_SINGULAR = 1e-11  # a singular value, relative to the largest, that is only rounding
_HUBER = 1.345 / special.ndtri(0.75)  # times the median absolute residual


class Quadratic(NamedTuple):
    """The function ½(θ − centre)' hessian (θ − centre) − pull'(θ − centre)."""

    hessian: Array
    centre: Array
    pull: Array | float = 0.0

    def gradient(self, theta: Array) -> Array:
        return self.hessian @ (theta - self.centre) - self.pull


def gram(rows: Array, scales: Array) -> Array:
    """The sum of scale² · xx' over rows (x, y, weight)."""
    scaled = _scaled(rows, scales)
    return scaled.T @ scaled


@kernel
def _scaled(rows: Array, scales: Array) -> Array:
    result = np.empty((len(rows), rows.shape[1] - 2))
    for t in range(len(result)):
        for i in range(result.shape[1]):
            result[t, i] = scales[t] * rows[t, i]
    return result


def power(matrix: Array, exponent: float) -> Array:
    """A power of a positive semi-definite matrix, whose smallest eigenvalues may be rounding."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent @ vectors.T


def whitening(x: Array) -> tuple[Array, int]:
    """B such that the columns of xB are orthonormal in the mean, and the rank of x.

    The last columns of B span the directions in which x has no extent.
    """
    scales = np.sqrt(np.einsum("ij,ij->j", x, x) / len(x))
    scales[scales == 0] = 1.0
    x = x / (scales * np.sqrt(len(x)))
    squares, vectors = np.linalg.eigh(x.T @ x)
    if squares[0] > 1e-8 * squares[-1]:
        return vectors / np.sqrt(squares) / scales[:, None], len(squares)
    _, values, vectors = np.linalg.svd(np.linalg.qr(x, mode="r"))  # slower, and twice the digits
    spanned = values > _SINGULAR * values[0]
    return vectors.T / np.where(spanned, values, 1.0) / scales[:, None], int(spanned.sum())


def minimise(
    loss: Loss, rows: Array, rest: Quadratic, theta: Array, tolerance: float
) -> tuple[Array, Array]:
    """The minimiser of the rows' loss plus `rest`, and the Hessian there.

    It stops once a step is shorter than `tolerance` standard errors, roughly.
    """
    x = rows[:, :-2]
    u = x @ theta
    slopes, curvatures = loss.derivatives(u, rows)
    for _ in range(200):
        hessian = gram(rows, np.sqrt(curvatures)) + rest.hessian
        gradient = slopes @ x + rest.gradient(theta)
        step = -power(hessian, -1) @ gradient
        fall, moves = -gradient @ step, x @ step
        dispersion = 1.0 if loss.name == "logistic" else slopes @ slopes / (curvatures.sum() or 1)
        for share in 0.5 ** np.arange(60):  # the loss is convex: halve until it stops rising
            slopes, curvatures = loss.derivatives(u + share * moves, rows)
            if slopes @ moves + rest.gradient(theta + share * step) @ step <= fall / 4:
                break
        theta, u = theta + share * step, u + share * moves
        if fall <= tolerance**2 * dispersion or np.abs(moves).max() <= 1e-13 * np.abs(u).max():
            break
    return theta, hessian


def begin(loss: Loss, rows: Array) -> tuple[Loss, Quadratic, Array]:
    """From whitened pilot rows: the loss with its width chosen, the ridge, and a rough fit."""
    x, y, weights = rows[:, :-2], rows[:, -2], rows[:, -1]
    curvature = 1.0
    if loss.linked:  # start from the same prediction for every row
        mean = float(np.average(y, weights=weights)) or 1 / len(y)
        mean = mean if loss.name == "poisson" else min(mean, 1 - 1 / len(y))
        link = np.log(mean) if loss.name == "poisson" else special.logit(mean)
        theta = link * x.mean(axis=0)
        curvature = mean if loss.name == "poisson" else 0.25
    else:
        tamed = y if loss.name == "squared" else np.clip(y, *np.quantile(y, [0.01, 0.99]))
        theta = tamed @ x / len(y)
        theta += (tamed - x @ theta) @ x / len(y)  # the columns are orthonormal only up to rounding

    def ridge() -> Quadratic:
        return Quadratic(RIDGE * curvature * weights.mean() * np.eye(len(theta)), theta)

    if loss.name in ("huber", "quantile") and not loss.width:
        for _ in range(20):  # the width and the residuals depend on each other
            before, loss = loss.width, replace(loss, width=_width(loss, rows, y - x @ theta))
            if loss.name == "quantile":
                curvature = 0.1 / loss.width
            theta, _ = minimise(loss, rows, ridge(), theta, 0.3)
            if abs(loss.width - before) < (0.01 if loss.name == "huber" else 0.1) * before:
                break
    return loss, ridge(), theta


def _width(loss: Loss, rows: Array, residuals: Array) -> float:
    y, weights, dim = rows[:, -2], rows[:, -1], rows.shape[1] - 2
    if loss.name == "huber":
        width = _HUBER * np.quantile(np.abs(residuals), 0.5, weights=weights, method="inverted_cdf")
    else:  # the band of Hall and Sheather, and wider for many coefficients
        z, level = special.ndtri(loss.quantile), loss.quantile
        share = (0.92 * np.exp(-z * z) / (2 * z * z + 1) * max(dim / 5, 1) / len(y)) ** (1 / 3)
        levels = level + min(share, 0.8 * level, 0.8 * (1 - level)) * np.array([-1, 1])
        width = np.ptp(np.quantile(residuals, levels, weights=weights, method="inverted_cdf")) / 2
    # Ties, or a perfect fit, would make it zero.
    spread = np.subtract(*np.quantile(y, [0.75, 0.25])) or y.std()
    floor = max(1e-6 * np.median(np.abs(residuals)), 1e-12 * np.median(np.abs(y)))
    return float(max(width or 1e-3 * spread, floor) or 1.0)
