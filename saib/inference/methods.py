"""Interval methods. Each is one function from a path's summary to a `Spread`.

The interval is θ̄ ± q √(variance / n), where q is a quantile of the method's pivot. Every
variance here is a quadratic form in the path, so covariances follow by polarisation and a method
need not supply them. Bandwidths and batch sizes count iterates; on a tracker they are rounded to
whole blocks.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.base.jit import kernel
from saib.inference import spectrum
from saib.inference.pivots import Pivot, RandomScaling, Student
from saib.inference.summary import Summary


class Spread(NamedTuple):
    """A method's answer."""

    variance: Array  # per coordinate, on the scale of n · Var θ̄
    pivot: Pivot
    memory: float = np.inf  # the longest relaxation time that the method can bear


Method = Callable[[Summary], Spread]
MethodLike = str | Callable[[Array], Any]
_NORMAL = Student()


def random_scaling(summary: Summary) -> Spread:
    """V = n⁻² Σ_j S_j², where S_j are the centred partial sums."""
    series, size = summary.series
    variance = size**3 * _bridge(series) / summary.n**2
    if summary.scaling is not None:
        variance = np.where(np.isnan(summary.scaling), variance, summary.scaling)
    return Spread(variance, RandomScaling(), summary.n / 30)


def spectral_variance(summary: Summary, bandwidth: int | None = None) -> Spread:
    """Autocovariances under a Tukey–Hanning window, ⌊n^¾⌋ wide by default. It can be negative."""
    series, size = summary.series
    lags = _terms(summary, bandwidth, "bandwidth", math.isqrt(math.isqrt(summary.n**3)), 1)
    return Spread(size * _tukey_hanning(series, lags), _NORMAL, lags * size / 5)


def batch_means(summary: Summary, batch_size: int | None = None) -> Spread:
    """The variance of adjacent batch means: by default ⌊√n⌋ batches of ⌊√n⌋ iterates."""
    series, size = summary.series
    root = math.isqrt(summary.n)
    terms = _terms(summary, batch_size, "batch_size", root, 2)
    batches = root if batch_size is None and size == 1 else series.shape[1] // terms
    return Spread(size * _batches(series, terms, batches), _NORMAL, terms * size / 6)


def overlapping_batch_means(summary: Summary, batch_size: int | None = None) -> Spread:
    """As batch means, from every window of that length."""
    series, size = summary.series
    b, n = _terms(summary, batch_size, "batch_size", math.isqrt(summary.n), 2), series.shape[1]
    sums = np.cumsum(np.pad(series, ((0, 0), (1, 0))), axis=1)
    windows = sums[:, b:] - sums[:, :-b]
    variance = np.einsum("ij,ij->i", windows, windows) * n / (b * (n - b) * (n - b + 1))
    return Spread(size * variance, _NORMAL, b * size / 6)


def lugsail(summary: Summary, batch_size: int | None = None) -> Spread:
    """2Σ(b) − Σ(b/3) from batch means, whose bias is upward. It can be negative."""
    series, size = summary.series
    default = max(math.isqrt(summary.n), 3 * size)
    b, n = _terms(summary, batch_size, "batch_size", default, 2), series.shape[1]
    short = max(b // 3, 1)
    variance = 2 * _batches(series, b, n // b) - _batches(series, short, n // short)
    return Spread(size * variance, _NORMAL, b * size / 2)


def cosine(summary: Summary, dof: int | None = None) -> Spread:
    """The mean square of the lowest `dof` cosine coefficients, with Student's t.

    Without `dof`, each coordinate takes as many as its relaxation time allows.
    """
    if dof is None:
        fit = spectrum.fit(summary.full, summary.slowest / summary.size)
        return Spread(summary.size * fit.variance, Student(fit.dof))
    series, size = summary.series
    dof = checks.count(dof, "dof")
    if dof >= series.shape[1]:
        raise SaibError(f"dof={dof} is too many for {series.shape[1]} iterates or blocks.")
    variance = size * spectrum.periodogram(series, dof).mean(axis=1)
    return Spread(variance, Student(dof), summary.n / (4 * dof))


def plug_in(summary: Summary) -> Spread:
    """The sandwich H⁻¹SH⁻ᵀ, from Hessians and gradients of independent rows."""
    if summary.sandwich is None:
        raise SaibError(
            'method="plug_in" needs gradients and Hessians, which a path does not hold. '
            "Use saib.plug_in or saib.coverage_study on a regression problem."
        )
    return Spread(np.sum(summary.sandwich**2, axis=1), _NORMAL)


METHODS: dict[str, Callable[..., Spread]] = {
    "auto": cosine,  # and a burn-in of its own choice
    "random_scaling": random_scaling,
    "spectral_variance": spectral_variance,
    "batch_means": batch_means,
    "overlapping_batch_means": overlapping_batch_means,
    "lugsail": lugsail,
    "cosine": cosine,
    "plug_in": plug_in,
}


def resolve(method: MethodLike, **options: Any) -> tuple[str, Method]:
    """The name and the function of a method that is given by name or as a user's function."""
    if callable(method):
        name = getattr(getattr(method, "func", method), "__name__", type(method).__name__)
        return name, partial(_users, partial(method, **options))
    if not isinstance(method, str) or method not in METHODS:
        raise SaibError(f"Unknown method {method!r}. Give a function or one of {list(METHODS)}.")
    allowed = list(inspect.signature(METHODS[method]).parameters)[1:]
    if unknown := sorted(set(options) - set(allowed)):
        raise SaibError(f"method={method!r} has no option {unknown[0]!r}. It takes {allowed}.")
    return method, partial(METHODS[method], **options)


def _users(function: Callable[[Array], Any], summary: Summary) -> Spread:
    """Call `function(centred path) -> (long-run variance, degrees of freedom)`."""
    series, size = summary.series
    answer = function(series.T.copy())
    try:
        variance, dof = answer if isinstance(answer, tuple) else ()
        variance = checks.floats(variance, "variance").reshape(len(series))
        dof = np.broadcast_to(checks.floats(dof, "dof"), len(series))
        if not (dof > 0).all():
            raise ValueError(dof)
    except ValueError:
        raise SaibError(
            "An interval method must return (variance, dof): the long-run variance of each of the "
            f"{len(series)} columns, and degrees of freedom above 0 (np.inf for normal quantiles)."
        ) from None
    return Spread(size * variance, Student(dof))


def _terms(summary: Summary, given: int | None, name: str, default: int, fit: int) -> int:
    """A length in iterates as a number of terms of the series, which must hold `fit` of them."""
    series, size = summary.series
    length = default if given is None else checks.count(given, name)
    terms = max(round(length / size), 1)
    if terms * fit > series.shape[1]:
        raise SaibError(f"{name}={length:,} is too long for {summary.n:,} iterates. Lower it.")
    return terms


@kernel
def _bridge(series: Array) -> Array:
    dim, n = series.shape
    result = np.empty(dim)
    for i in range(dim):
        partial_sum = total = 0.0
        for t in range(n):
            partial_sum += series[i, t]
            total += partial_sum * partial_sum
        result[i] = total
    return result


@kernel
def _tukey_hanning(series: Array, lags: int) -> Array:
    """Linear in n: the window is ½ + ½cos(πs/b), and both parts have a sliding sum."""
    dim, n = series.shape
    cos, sin = np.cos(np.pi / lags), np.sin(np.pi / lags)
    result = np.empty(dim)
    for i in range(dim):
        box = real = imaginary = total = 0.0  # Σ x_{t−s} and Σ x_{t−s} e^{iπs/b}, over s < b
        for t in range(n):
            new = series[i, t]
            old = series[i, t - lags] if t >= lags else 0.0
            box += new - old
            real, imaginary = (
                cos * real - sin * imaginary + (new + old),
                sin * real + cos * imaginary,
            )
            total += new * (box + real - new)
        result[i] = total / n
    return result


@kernel
def _batches(series: Array, terms: int, batches: int) -> Array:
    result = np.empty(len(series))
    for i in range(len(series)):
        total = square = 0.0
        for k in range(batches):
            batch, batch_sum = series[i, k * terms : (k + 1) * terms], 0.0
            for t in range(terms):
                batch_sum += batch[t]
            total += batch_sum
            square += batch_sum * batch_sum
        result[i] = (square - total * total / batches) / (terms * (batches - 1))
    return result
