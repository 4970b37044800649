"""Intervals from runs that you already have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.inference import extrapolation
from saib.inference.methods import MethodLike, Spread, batch_means
from saib.inference.pivots import Student
from saib.inference.result import Result
from saib.inference.summary import Summary, dropped, refuse_wild
from saib.inference.tracker import Tracker


def infer(
    path: Any, method: MethodLike = "auto", burn_in: float | None = None, **options: Any
) -> Result:
    """Intervals for the limit of a path's average.

    Parameters
    ----------
    path
        Iterates in order: (n,) or (n, dim), an array or a DataFrame.
    method
        "auto", "random_scaling", "spectral_variance", "batch_means", "overlapping_batch_means",
        "lugsail" or "cosine". Or a function that takes the centred (n, dim) path and returns each
        column's long-run variance and its degrees of freedom.
    burn_in
        The number of iterates to drop, or a share below 1. Without it "auto" chooses its own and
        the other methods drop none.
    options
        The method's own: `bandwidth`, `batch_size` or `dof`.

    Examples
    --------
    >>> path = np.random.default_rng(0).normal(3, 1, size=10_000)
    >>> infer(path).conf_int().round(1)
       lower  upper
    0    3.0    3.0
    """
    array, names = _checked(path)
    skip = dropped(burn_in, len(array))
    summary = extrapolation.summarise(array, skip)
    return Result.of(summary, method, None if burn_in is None else 0, names, **options)


def extrapolate(
    runs: Sequence[Any],
    steps: Sequence[float],
    order: float = 1,
    method: MethodLike = "auto",
    burn_in: float | None = None,
    **options: Any,
) -> Result:
    """Intervals from two or three paths or trackers that saw the same noise at different steps.

    `order` is that of the bias in the step: 1 for smooth problems, ½ at a kink or a tie. For
    decaying steps give their leading constants. The other arguments are those of `infer`.
    """
    runs, powers = list(runs), extrapolation.powers_of(steps, order)
    if len(runs) not in (2, 3) or len(powers) != len(runs):
        raise SaibError(
            f"Give two or three runs and a step for each, not {len(runs)} and {len(powers)}."
        )
    runs, powers = [runs[k] for k in np.argsort(powers)], np.sort(powers)
    if all(isinstance(run, Tracker) for run in runs):
        _alike([((run.nobs, run.dim), run.names) for run in runs])
        summary = extrapolation.combine_summaries([run.summarise() for run in runs], powers)
        return Result.of(summary, method, burn_in, runs[0].names, **options)
    paths, names = _stacked(runs)
    path = extrapolation.combine_paths(paths, powers)
    summary = extrapolation.summarise(path, dropped(burn_in, len(path)))
    return Result.of(summary, method, None if burn_in is None else 0, names, **options)


def parallel_runs(paths: Sequence[Any], burn_in: float = 0) -> Result:
    """Intervals from K independent runs of equal length, by Student's t with K − 1 degrees.

    `burn_in` is dropped from each. What is left of a start that they share does not show in their
    spread, and is checked on their mean path.
    """
    stack, names = _stacked(paths)
    if len(stack) < 2:
        raise SaibError(f"parallel_runs needs at least two paths, not {len(stack)}.")
    return Result(*side_by_side(stack, burn_in), names)


def side_by_side(paths: Array, burn_in: float | None) -> tuple[Summary, str, Any, Summary]:
    """The summary of (runs, n, dim) paths laid end to end, its method, and that of their mean."""
    runs, n, dim = paths.shape
    kept = paths[:, dropped(burn_in, n) :]

    def between_runs(summary: Summary) -> Spread:
        return Spread(batch_means(summary, kept.shape[1]).variance, Student(runs - 1))

    joined = Summary.of(kept.reshape(-1, dim))
    return joined, "parallel_runs", between_runs, Summary.of(kept.mean(axis=0))


def _checked(path: Any) -> tuple[Array, Any]:
    if isinstance(path, Tracker):
        raise SaibError("A path is needed here. For a Tracker, call its own infer().")
    names = None
    if isinstance(path, pd.Series | pd.DataFrame):
        path = pd.DataFrame(path)
        names = path.columns
        for name, dtype in path.dtypes.items():
            if dtype.kind not in "biuf":
                raise SaibError(f"Column {name!r} of the path holds {dtype}, not numbers. Drop it.")
        path = path.to_numpy(np.float64, na_value=np.nan)
    array = checks.floats(path, "path")
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not array.shape[1]:
        raise SaibError(f"path must have shape (n,) or (n, dim), not {array.shape}.")
    refuse_wild(array, names=names)
    remembers = isinstance(path, extrapolation.ExtrapolatedPath) and path.gaps is not None
    return path if remembers else array, names


def _stacked(paths: Sequence[Any]) -> tuple[Array, Any]:
    checked = [_checked(path) for path in paths]
    _alike([(path.shape, None if names is None else list(names)) for path, names in checked])
    return np.array([path for path, _ in checked]), checked[0][1] if checked else None


def _alike(layouts: list[Any]) -> None:
    if any(layout != layouts[0] for layout in layouts):
        raise SaibError(f"The runs must have the same shape and column names, not {layouts}.")
