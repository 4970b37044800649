"""The answer: estimates, intervals, tests, and the reasons not to trust them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError, warn
from saib.inference import diagnostics, joint, methods
from saib.inference.report import Report, listing
from saib.inference.summary import FEWEST, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LIMIT_NOTE = (
    "These cover the limit of the average. With a nonlinear rule or Markov noise, a constant step "
    "biases that limit, and only extrapolation can reveal or remove it."
)


class WaldTest(NamedTuple):
    """A joint test. The statistic is not divided by the number of restrictions."""

    statistic: float
    pvalue: float
    restrictions: int


@dataclass(frozen=True)
class Caution:
    """A warning from outside the path, such as a regression's about its rows."""

    message: str
    coords: Sequence[int] | None = None  # the coordinates that it concerns; None for all


class Result:
    """Intervals for the limit of an average. `saib.infer` and its relatives return one.

    Attributes
    ----------
    params
        The average.
    nobs, burn_in
        The numbers of iterates averaged and dropped.
    method
        The interval method's name.
    warnings
        The reasons not to trust an interval, each also issued as a `SaibWarning`.
    notes
        Further lines that `summary` prints.
    """

    def __init__(
        self,
        summary: Summary,
        method: str,
        estimator: methods.Method,
        witness: Summary | None = None,
        names: Any = None,
        *,
        nobs: int | None = None,
        notes: Sequence[str] = (),
        cautions: Sequence[Caution] = (),
    ) -> None:
        self._summary, self._estimator, self._witness = summary, estimator, witness
        self._cautions = list(cautions)
        self._spread = estimator(summary)
        self._health = diagnostics.examine(witness or summary)
        variance, self._flags = self._health.judge(self._spread)
        self._scale = np.sqrt(variance / summary.n)
        self._index = pd.RangeIndex(len(variance)) if names is None else pd.Index(names)
        self.method, self.notes = method, list(notes)
        self.nobs, self.burn_in = nobs or summary.n, summary.skipped
        self.warnings = [caution.message for caution in cautions] + [
            advice.format(listing(self._index[self._flags & flag > 0]))
            for flag, advice in diagnostics.ADVICE.items()
            if (self._flags & flag).any()
        ]
        for message in self.warnings:
            warn(message)

    @staticmethod
    def of(
        summary: Summary,
        method: methods.MethodLike,
        burn_in: float | None,
        names: Any,
        **options: Any,
    ) -> "Result":
        """Apply a burn-in and a method, as the user gave them, to a summary."""
        name, estimator = methods.resolve(method, **options)
        summary = summary.after(burn_in)
        if name == "auto" and burn_in is None:
            summary = diagnostics.settled(summary)
        notes = [LIMIT_NOTE] if summary.chains is None else []
        return Result(summary, name, estimator, names=names, notes=notes)

    @property
    def params(self) -> pd.Series:
        return pd.Series(self._summary.average, self._index, name="estimate")

    @property
    def tvalues(self) -> pd.Series:
        """The studentised estimates. Under random scaling they are far from normal."""
        return (self.params / self._scale).rename("t")

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for a limit of zero."""
        values = self._spread.pivot.pvalue(self.tvalues.to_numpy())
        return pd.Series(values, self._index, name="pvalue")

    @property
    def diagnostics(self) -> pd.DataFrame:
        """Each coordinate's relaxation time and effective sample size, and if it is flagged."""
        flagged = self._flags > 0
        for caution in self._cautions:
            flagged[slice(None) if caution.coords is None else list(caution.coords)] = True
        columns = {
            "relaxation_time": self._health.relaxation,
            "effective_n": self._health.effective,
            "flagged": flagged,
        }
        return pd.DataFrame(columns, self._index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals of level 1 − alpha. They are NaN where a warning says that there is none."""
        half = self._spread.pivot.quantile(checks.level(alpha)) * self._scale
        centre = self._summary.average
        return pd.DataFrame({"lower": centre - half, "upper": centre + half}, self._index)

    def linear_combination(self, R: Any, shift: Any = 0.0, names: Any = None) -> "Result":
        """The result for Rθ + shift. `R` is one row or several, by position or by label."""
        matrix = self._matrix(R)
        shift = self._vector(shift, "shift", len(matrix))
        if names is None and isinstance(R, pd.DataFrame):
            names = R.index
        if names is not None and len(names) != len(matrix):
            raise SaibError(f"There are {len(names)} names for {len(matrix)} combinations.")
        cautions = [
            caution
            if caution.coords is None
            else replace(caution, coords=np.flatnonzero(matrix[:, caution.coords].any(1)).tolist())
            for caution in self._cautions
        ]
        return Result(
            self._summary.transform(matrix, shift),
            self.method,
            self._estimator,
            self._witness and self._witness.transform(matrix, shift),
            names,
            nobs=self.nobs,
            notes=self.notes,
            cautions=[caution for caution in cautions if caution.coords != []],
        )

    def wald_test(self, R: Any, q: Any = 0.0) -> WaldTest:
        """Test Rθ = q jointly."""
        region = self._region(self._matrix(R))
        restrictions = len(region.centre)
        error = np.linalg.solve(region.root, region.centre - self._vector(q, "q", restrictions))
        statistic = float(error @ error)
        return WaldTest(statistic, region.pivot.wald_pvalue(statistic, restrictions), restrictions)

    def conf_ellipse(
        self, coords: Sequence[Any] = (0, 1), alpha: float = 0.05, points: int = 200
    ) -> pd.DataFrame:
        """Points around the joint confidence region of two coordinates."""
        pair = self._positions(coords)
        if len(pair) != 2:
            raise SaibError(f"An ellipse needs two coordinates, not {len(pair)}.")
        region = self._region(self._picks(pair))
        radius = np.sqrt(region.pivot.wald_quantile(checks.level(alpha), 2))
        angle = np.linspace(0, 2 * np.pi, checks.count(points, "points", 3))
        circle = radius * np.column_stack([np.cos(angle), np.sin(angle)])
        return pd.DataFrame(region.centre + circle @ region.root.T, columns=self._index[pair])

    def trace(self, coord: Any = 0, alpha: float = 0.05) -> pd.DataFrame:
        """One coordinate's average and interval, as they stood at up to 60 earlier values of n."""
        whole = self._summary.transform(self._picks(self._positions([coord])))
        blocks, alpha, rows = whole.means.shape[1], checks.level(alpha), {}
        for last in np.unique(np.linspace(FEWEST, blocks, 60).astype(int)):
            part = whole.cut(0, int(last))
            try:
                spread = self._estimator(part)
            except SaibError:  # a given bandwidth or batch does not fit yet
                continue
            variance, _ = diagnostics.examine(part).judge(spread)
            half = spread.pivot.quantile(alpha) * np.sqrt(variance / part.n)
            rows[part.skipped + part.n] = part.average + half * np.array([0, -1, 1])
        table = pd.DataFrame.from_dict(rows, "index", columns=["estimate", "lower", "upper"])
        return table.rename_axis("n")

    def summary(self, alpha: float = 0.05) -> Report:
        """The table of estimates with its notes and warnings, for a terminal or for Jupyter."""
        parts = [self.params, self.conf_int(alpha), self.pvalues, self.diagnostics]
        dropped = f" after a burn-in of {self.burn_in:,}" if self.burn_in else ""
        title = (
            f"{100 * (1 - checks.level(alpha)):.6g}% intervals by {self.method}, "
            f"n = {self.nobs:,}{dropped}"
        )
        return Report(title, pd.concat(parts, axis=1), self.notes, self.warnings)

    def plot(
        self, coords: Any = None, alpha: float = 0.05, truth: Any = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the average and its interval against n, by default for the first six coordinates.

        `truth`, one value for every coordinate of the result, is drawn over them.
        """
        from saib import plots

        chosen = list(range(len(self._index))[:6]) if coords is None else self._positions(coords)
        if truth is not None:
            truth = self._vector(truth, "truth", len(self._index))[chosen]
        trace = partial(self.trace, alpha=alpha)
        return plots.traces({self._index[k]: trace(self._index[k]) for k in chosen}, truth, ax)

    def plot_coefficients(
        self, coords: Any = None, alpha: float = 0.05, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw each estimate with its interval. Those that a warning concerns are hollow."""
        from saib import plots

        table = self.summary(alpha).table
        chosen = table if coords is None else table.iloc[self._positions(coords)]
        return plots.coefficients(chosen, ax)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _region(self, matrix: Array) -> joint.Region:
        return joint.region(self._summary, self._estimator, matrix)

    def _positions(self, coords: Any) -> list[int]:
        """Coordinates given by label or, failing that, by position."""
        labels, positions = self._index.tolist(), []
        for coord in checks.several(coords):
            if coord in labels:
                positions.append(labels.index(coord))
            elif isinstance(coord, int | np.integer) and -len(labels) <= coord < len(labels):
                positions.append(int(coord) % len(labels))
            else:
                raise SaibError(f"There is no coordinate {coord!r} among {listing(self._index)}.")
        return positions

    def _picks(self, positions: list[int]) -> Array:
        return np.equal.outer(positions, np.arange(len(self._index))) * 1.0

    def _matrix(self, R: Any) -> Array:
        if isinstance(R, dict | pd.Series):
            R = pd.Series(R).to_frame().T
        if isinstance(R, pd.DataFrame):
            return checks.finite(R, "R") @ self._picks(self._positions(R.columns))
        return checks.finite(np.atleast_2d(checks.floats(R, "R")), "R", (None, len(self._index)))

    @staticmethod
    def _vector(values: Any, name: str, length: int) -> Array:
        array = checks.floats(values, name)
        return checks.finite(np.full(length, array) if array.ndim == 0 else array, name, (length,))
