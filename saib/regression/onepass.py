"""One pass of averaged SGD over rows (x, y, weight), with no tuning.

1. The first rows are a pilot. Its fit is the start, and its Hessian whitens the later rows.
2. Two chains, with steps η and 2η, run over those rows and are extrapolated. The quantile loss is
   not smooth, so extrapolation would only add noise, and it has one chain of step η/2.
3. With g and H a row's gradient and Hessian at the iterate θ_t that met it, the row is remembered
   as the quadratic with gradient g + H(θ − θ_t). The sum of these is least at
   (ΣH)⁻¹ Σ(Hθ_t − g): the average of the iterates, weighted by curvature, and corrected for the
   gradient that the chain has not yet worked off. The correction lets the steps be small.
4. A row that is too unusual for a gradient step (a rare level, an outlier) is kept with the pilot.
5. The estimate minimises the kept rows' loss plus the quadratics. Whenever the rows double, the
   chains restart from it and the whitening is renewed.

Everything happens at fixed counts of rows, so the caller's chunks cannot change the answer.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from saib.base import checks
from saib.base.checks import Array, Indices
from saib.base.errors import SaibError
from saib.base.jit import kernel
from saib.engine.loop import Chains, chunk_rows, compiled
from saib.engine.steps import Decay
from saib.inference import extrapolation
from saib.inference.tracker import Tracker
from saib.regression import pilot
from saib.regression.losses import Loss, gradient_step

BLOCK = 4096
GROUP = 32
"""Rows are averaged in groups of this many before they are tracked."""
_STEP, _POWER = 0.4, 0.75  # at row t the step is 0.4 (t/d)^−0.75 / d
_ROWS_PER_TERM, _INFORMATION_PER_TERM = 40, 10  # that the pilot grows to
_LEVERAGE = 0.01  # keep a row that has had fewer than a hundred like it, in effect
_INFLUENCE = 0.25  # or that moves the estimate by more than the root of this, in standard errors


def capacity(dim: int) -> int:
    """The most rows that are kept. The pilot takes at most half."""
    return min(2**17, 2**25 // dim)


@dataclass
class OnePass:
    """The state after the pilot. Vectors and matrices are in the pilot's whitened coordinates."""

    loss: Loss
    basis: Array  # θ in the user's units is basis @ θ
    rank: int  # of the pilot's columns
    pilot_rows: int
    ridge: float
    anchor: Array  # where the ridge pulls
    kept: Array  # rows, whitened
    places: Indices  # their positions in the stream
    seen: int
    centre: Array  # the estimate at the last restart
    hessian: Array  # summed over the rows that the chains saw
    outer: Array  # and likewise the gradients' outer products
    # For each group of rows: its mean of −gradient at `centre`, less `shift` (0 in the pilot,
    # which is kept); then its means of x and y.
    tracker: Tracker
    shift: Array
    overflow: int = 0  # rows that should have been kept, when there was no room
    restarted: int = 0  # `seen` at the last restart
    due: int = 0  # the number of kept rows that forces the next
    curvature: float = 0.0  # a typical row's, for unit weight
    dispersion: float = 0.0  # a typical squared slope over a typical curvature
    root: Array = field(default_factory=lambda: np.empty(0))  # the chains run on θ = root @ φ
    back: Array = field(default_factory=lambda: np.empty(0))  # its inverse
    states: Array = field(default_factory=lambda: np.empty(0))  # as `gradient_step` has them

    @classmethod
    def begin(cls, loss: Loss, rows: Array, last: bool = False) -> Self | None:
        """Fit a pilot, or return None if it needs more rows and they are not the `last`."""
        n, dim = len(rows), rows.shape[1] - 2
        if not (last or 2 * n > capacity(dim) // 2 or _enough(loss, rows)):
            return None
        basis, rank = pilot.whitening(rows[:, :-2])
        kept = _transformed(rows, basis)
        loss, ridge, theta = pilot.begin(loss, kept)
        tracker = Tracker(2 * dim + 1)
        means = _group_means(kept, np.zeros(n))[1, :, :-1]
        tracker.update(np.column_stack([np.zeros((len(means), dim)), means]))
        sums = np.zeros((dim, dim))
        places = np.arange(n, dtype=np.int64)
        state = basis, rank, n, float(ridge.hessian[0, 0]), ridge.centre, kept, places, n
        model = cls(loss, *state, theta, sums, sums.copy(), tracker, np.zeros(dim))
        if not last:
            model._restart(tolerance=0.1)
        return model

    @property
    def dim(self) -> int:
        return len(self.basis)

    @property
    def block(self) -> int:
        """The length of the next block. Later ones are longer, if they still fit in the cache."""
        return BLOCK * max(min(self.seen // (8 * BLOCK), chunk_rows(self.dim) // BLOCK), 1)

    def solve(self, tolerance: float) -> Array:
        """Move `centre` to the estimate, and return the Hessian of all rows."""
        summary = self.tracker.summarise()
        rows = summary.n * GROUP
        streamed = max(rows - self.pilot_rows, 1)
        ridge = pilot.Quadratic(self.ridge * np.eye(self.dim), self.anchor)
        pull = rows * summary.average[: self.dim] + streamed * self.shift
        pull -= ridge.gradient(self.centre)
        rest = pilot.Quadratic(self.hessian + ridge.hessian, self.centre, pull)
        theta, hessian = pilot.minimise(self.loss, self.kept, rest, self.centre, tolerance)
        self.shift = self.shift - self.hessian @ (theta - self.centre) / streamed
        self.centre = theta
        return hessian

    def absorb(self, rows: Array) -> None:
        """Take a block, or the shorter one that ends the stream."""
        if self.seen >= 2 * self.restarted or len(self.kept) >= self.due:
            self._restart(tolerance=1.0)
        dim, loss, multiples = self.dim, self.loss, _multiples(self.loss)
        if loss.name == "quantile":
            loss = replace(loss, width=loss.width * (self.pilot_rows / self.seen) ** (1 / 3))
        samples = _transformed(rows, self.basis @ self.root)
        fitted, lengths = _measured(samples, self.back @ self.centre)
        self._set_aside(rows, samples, fitted, lengths / self.restarted)

        step = _STEP / dim * (dim / (self.seen + len(rows) / 2)) ** _POWER
        steps = [Decay.of(multiple * step) for multiple in multiples]
        chains = Chains(compiled(gradient_step), loss.params, steps, self.states[0], np.inf)
        chains.thetas = self.states
        met = chains.advance(samples, dim + np.arange(3))
        pulls, roots = _combined(met, fitted, extrapolation.weights(multiples), loss.linked)

        pull, moments = _group_means(samples, pulls)
        tracked = [pull[:, :dim] @ self.back - self.shift, moments[:, :dim] @ self.back]
        self.tracker.update(np.column_stack([*tracked, moments[:, dim]]))
        self.hessian += self.back @ pilot.gram(samples, roots) @ self.back
        self.outer += self.back @ pilot.gram(samples, met[0, :, 1].copy()) @ self.back
        self.seen += len(rows)

    def _restart(self, tolerance: float) -> None:
        hessian = self.solve(tolerance)
        first = self.kept[: self.pilot_rows]
        slopes, curvatures = self.loss.derivatives(first[:, :-2] @ self.centre, first)
        total = curvatures.sum() + self.ridge
        self.curvature, self.dispersion = total / first[:, -1].sum(), slopes @ slopes / total
        self.root = pilot.power(hessian / self.seen, -0.5)
        self.back = np.linalg.inv(self.root)
        start = np.append(self.back @ self.centre, np.zeros(3))
        self.states = np.tile(start, (len(_multiples(self.loss)), 1))
        self.restarted, self.due = self.seen, len(self.kept) * 5 // 4

    def _set_aside(self, rows: Array, samples: Array, fitted: Array, lengths: Array) -> None:
        """Keep the unusual rows, and hide them from the chains by a weight of zero."""
        slopes, curvatures = self.loss.derivatives(fitted, samples)
        typical, limit = self.curvature * samples[:, -1], _LEVERAGE
        if self.loss.linked:  # rare events tell less for each row
            typical = np.maximum(curvatures, typical)
            limit *= min(1, 5 * self.curvature / (self.dispersion + self.ridge))
        leverages = lengths * typical
        decisive = slopes**2 * lengths > _INFLUENCE * self.dispersion
        unusual = np.flatnonzero(decisive | (leverages > max(limit, 6 * self.dim / self.restarted)))
        chosen, left = np.split(unusual, [max(capacity(self.dim) - len(self.kept), 0)])
        self.overflow += int((leverages[left] > 1).sum())
        if len(chosen):
            self.kept = np.concatenate([self.kept, _transformed(rows[chosen], self.basis)])
            self.places = np.concatenate([self.places, self.seen + chosen])
            samples[chosen, -1] = 0.0

    def copy(self) -> Self:
        """A copy that can go on alone. Only these parts are ever changed in place."""
        parts = "hessian", "outer", "states", "tracker"
        return replace(self, **{name: copy.deepcopy(getattr(self, name)) for name in parts})

    def to_arrays(self) -> dict[str, Any]:
        """The state, as it is saved."""
        plain = {item.name: getattr(self, item.name) for item in fields(self)}
        loss, tracker = plain.pop("loss"), plain.pop("tracker")
        return plain | tracker.to_arrays() | {"width": loss.width}

    @classmethod
    def from_arrays(cls, loss: Loss, arrays: Mapping[str, Any], dim: int) -> Self:
        """The inverse of `to_arrays`. The kernels trust the shapes, so they are checked here."""
        kept, square = len(arrays["kept"]), (dim, dim)
        shapes: dict[str, Any] = {"kept": (kept, dim + 2), "places": (kept,)}
        shapes |= dict.fromkeys(["basis", "hessian", "outer", "root", "back"], square)
        shapes |= dict.fromkeys(["anchor", "centre", "shift"], (dim,))
        shapes["states"] = (len(_multiples(loss)), dim + 3)
        state: dict[str, Any] = {
            "loss": replace(loss, width=checks.number(arrays["width"], "The saved width")),
            "tracker": Tracker.from_arrays(arrays),
        }
        for item in fields(cls):
            if item.name not in state:
                name = item.name
                value = checks.finite(arrays[name], f"The saved {name}", shapes.get(name, ()))
                state[name] = value if name in shapes else item.type(value)  # type: ignore[operator]
        model = cls(**state | {"places": state["places"].astype(np.int64)})
        if (model.tracker.dim, model.tracker.nobs * GROUP) != (2 * dim + 1, model.seen):
            raise SaibError("The saved state is damaged: its counts of rows disagree.")
        return model


def _multiples(loss: Loss) -> Array:
    return np.array([0.5] if loss.name == "quantile" else [1.0, 2.0])


def _enough(loss: Loss, rows: Array) -> bool:
    """Whether a pilot holds enough rows, and enough events, for its number of coefficients."""
    y, dim = rows[:, -2], rows.shape[1] - 2
    events = {
        "logistic": len(y) * y.var(),
        "poisson": np.count_nonzero(y),
        "quantile": len(y) * loss.quantile * (1 - loss.quantile),
    }.get(loss.name, len(y))
    return len(y) >= _ROWS_PER_TERM * dim and events >= _INFORMATION_PER_TERM * dim


def _transformed(rows: Array, matrix: Array) -> Array:
    result = np.empty(rows.shape)
    np.matmul(rows[:, :-2], matrix, out=result[:, :-2])
    result[:, -2:] = rows[:, -2:]
    return result


@kernel
def _measured(rows: Array, theta: Array) -> Array:
    """Each row's x'θ and x'x."""
    result = np.empty((2, len(rows)))
    for t in range(len(rows)):
        fitted = length = 0.0
        for i in range(len(theta)):
            fitted += rows[t, i] * theta[i]
            length += rows[t, i] * rows[t, i]
        result[0, t], result[1, t] = fitted, length
    return result


@kernel
def _combined(met: Array, fitted: Array, weights: Array, smooth: bool) -> Array:
    """From each chain's u, slope and curvature: the row's −slope at `fitted`, and √curvature."""
    result = np.empty((2, len(fitted)))
    for t in range(len(fitted)):
        pull = curvature = 0.0
        for c in range(len(weights)):
            pull += weights[c] * (met[c, t, 2] * (met[c, t, 0] - fitted[t]) - met[c, t, 1])
            curvature += weights[c] * met[c, t, 2]
        result[0, t], result[1, t] = pull, np.sqrt(max(curvature, 0.0) if smooth else met[0, t, 2])
    return result


@kernel
def _group_means(rows: Array, factors: Array) -> Array:
    """The means of the rows times `factors`, and of the rows. A short group is padded with 0."""
    means = np.zeros((2, -(-len(rows) // GROUP), rows.shape[1]))
    for t in range(len(rows)):
        scaled, plain, row = means[0, t // GROUP], means[1, t // GROUP], rows[t]
        factor = factors[t] / GROUP
        for i in range(len(row)):
            scaled[i] += factor * row[i]
            plain[i] += row[i] * (1 / GROUP)
    return means
