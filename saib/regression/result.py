"""A regression's answer: a `Result` that also predicts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError, warn
from saib.inference import diagnostics, joint, methods
from saib.inference.pivots import Student
from saib.inference.result import Caution, Result
from saib.inference.summary import Summary
from saib.regression import tables
from saib.regression.design import Design
from saib.regression.evidence import SINGLES
from saib.regression.onepass import BLOCK

COSINES = 40


def guarded(summary: Summary) -> methods.Spread:
    """The cosine variance, which allows for dependent rows, but no less than the sandwich.

    The degrees of freedom are Satterthwaite's, from the rows of most influence.
    """
    assert summary.sandwich is not None
    dof = min(COSINES, summary.series[0].shape[1] // 2)
    sandwich = methods.plug_in(summary).variance
    shares = summary.sandwich[:, -SINGLES:] ** 2 / np.where(sandwich > 0, sandwich, 1)[:, None]
    variance = np.maximum(methods.cosine(summary, dof).variance, sandwich)
    return methods.Spread(variance, Student(2 / ((shares**2).sum(axis=1) + 1 / summary.n)))


class RegressionResult(Result):
    """Coefficients and their intervals, from `saib.fit` or `OnlineRegression.result`.

    Attributes
    ----------
    nobs, dropped
        The numbers of rows used, and left out for a missing value.
    threshold
        Huber's threshold, in the outcome's units, or None for another loss.
    """

    def __init__(
        self,
        summary: Summary,
        method: str,
        estimator: methods.Method,
        design: Design,
        *,
        dropped: int,
        threshold: float | None,
        notes: Sequence[str],
        cautions: Sequence[Caution],
    ) -> None:
        self.method, self.notes, self.nobs, self.burn_in = method, list(notes), summary.n, 0
        self.dropped, self.threshold = dropped, threshold
        self._estimator, self._witness = estimator, None
        self._design: Design | None = design
        self._adopt(summary, design.names, cautions)

    def _adopt(self, summary: Summary, names: Any, cautions: Sequence[Caution]) -> None:
        """The cautions replace a path's diagnostics, whose advice is about steps and burn-in."""
        self._summary, self._cautions = summary, list(cautions)
        self._index = pd.RangeIndex(len(summary.origin)) if names is None else pd.Index(names)
        self._spread = self._estimator(summary)
        variance = np.where(self._spread.variance > 0, self._spread.variance, np.nan)
        self._scale = np.sqrt(variance / summary.n)
        self._flags = np.isnan(variance) * int(diagnostics.Flag.NEGATIVE)
        self.warnings = [caution.message for caution in cautions]
        if self._flags.any() and not cautions:
            self.warnings.append(
                "Some intervals are missing: the fit is exact, or a variance estimate is negative."
            )
        for message in self.warnings:
            warn(message)

    @property
    def bse(self) -> pd.Series:
        """Standard errors. Under random scaling, only a scale for its own critical values."""
        return pd.Series(self._scale, self._index, name="bse")

    @property
    def _health(self) -> diagnostics.Health:  # type: ignore[override]
        """The path is uncorrelated unless the rows are not, which the cosines then show."""
        with np.errstate(invalid="ignore", divide="ignore"):
            ratio = guarded(self._summary).variance / methods.plug_in(self._summary).variance
        return diagnostics.Health(ratio / 2, self.nobs / ratio, self._flags)

    def linear_combination(self, R: Any, shift: Any = 0.0, names: Any = None) -> Result:
        """The result for Rθ + shift. `R` is one row or several, by position or by label."""
        matrix = self._matrix(R)
        names = R.index if names is None and isinstance(R, pd.DataFrame) else names
        if names is not None and len(names) != len(matrix):
            raise SaibError(f"There are {len(names)} names for {len(matrix)} combinations.")
        summary = self._summary.transform(matrix, self._vector(shift, "shift", len(matrix)))
        result = copy.copy(self)
        result._design = None
        result._adopt(summary, names, self._concerning(matrix))
        return result

    def apply(self, function: Callable[[pd.Series], Any]) -> Result:
        """The result for a smooth function of the coefficients, by the delta method.

        `function` takes them as a Series, and returns a number, an array, a Series or a dict.
        `result.apply(np.exp)` gives odds ratios. The p-values still test for zero.
        """

        def values(theta: pd.Series) -> pd.Series:
            with np.errstate(all="ignore"):
                answer = pd.Series(function(theta.copy()))
            checks.finite(answer, "The function's value at and near the estimate")
            return answer.astype(float)

        theta = self.params
        centre = values(theta)
        steps = np.diag(np.maximum(1e-3 * np.nan_to_num(self._scale, nan=1), 1e-9 * theta.abs()))
        slopes = [(values(theta + h) - values(theta - h)) / (2 * h.sum()) for h in steps]
        matrix = np.column_stack(slopes)
        return self.linear_combination(matrix, centre - matrix @ theta.to_numpy(), centre.index)

    def predict(self, frame: Any, alpha: float = 0.05) -> pd.DataFrame:
        """Each row's fitted mean, probability or quantile, with its confidence interval.

        The interval is for that fitted value, not for a new outcome. A row with a missing value
        gets NaN. After `fit_arrays`, `frame` is an array like X.
        """
        design, alpha = self._design, checks.level(alpha)
        if design is None:
            raise SaibError("predict needs the coefficients themselves, not a function of them.")
        frame = tables.as_frame(frame) if tables.is_table(frame) else tables.from_arrays(frame)
        table, answer = design.read(frame, outcome=False), np.full((len(frame), 3), np.nan)
        places = np.arange(len(frame)) if table.places is None else table.places
        summary = replace(self._summary, path=None)
        doubts: dict[str, None] = {}
        for first in range(0, len(places), BLOCK):
            chosen = slice(first, first + BLOCK)
            x = design.rows(table, chosen)[:, :-2]
            fitted = summary.transform(x)
            spread = self._estimator(fitted)
            variance = np.where(spread.variance >= 0, spread.variance, np.nan)
            variance[x[:, self._flags > 0].any(axis=1)] = np.nan
            half = spread.pivot.quantile(alpha) * np.sqrt(variance / fitted.n)
            ends = [fitted.average, fitted.average - half, fitted.average + half]
            answer[places[chosen]] = design.loss.mean(np.column_stack(ends))
            doubts |= dict.fromkeys(caution.message for caution in self._concerning(x))
        for message in doubts:
            warn(message)
        return pd.DataFrame(answer, frame.index, ["estimate", "lower", "upper"])

    def _concerning(self, matrix: Array) -> list[Caution]:
        cautions = [
            caution
            if caution.coords is None
            else replace(caution, coords=np.flatnonzero(matrix[:, caution.coords].any(1)).tolist())
            for caution in self._cautions
        ]
        return [caution for caution in cautions if caution.coords != []]

    def _region(self, matrix: Array) -> joint.Region:
        if self.method not in ("auto", "plug_in"):
            return super()._region(matrix)
        # The larger of two variances is no quadratic form: widen the sandwich by the mean excess.
        summary = self._summary.transform(matrix)
        spread, plain = self._estimator(summary), methods.plug_in(summary).variance
        assert summary.sandwich is not None and isinstance(spread.pivot, Student)
        rows = summary.sandwich / np.sqrt(np.where(plain > 0, plain, 1))[:, None]
        if (rank := np.linalg.matrix_rank(rows, 1e-10)) < len(rows):
            raise SaibError(f"R has {len(rows)} rows but rank {rank}. Drop the redundant ones.")
        scale = np.sqrt(plain * np.mean(spread.variance / plain) / summary.n)
        pivot = Student(float(np.min(spread.pivot.dof)) + len(rows) - 1)
        return joint.Region(summary.average, (np.linalg.qr(rows.T).R * scale).T, pivot)
