"""One pass of averaged SGD over rows (x, y, weight), with no tuning.

1. The first rows are a pilot. Its fit is the start, and its Hessian whitens the later rows.
2. Two chains, with steps η and 2η, run over those rows and are extrapolated.
3. A block of rows leaves its average iterate θ̄, its summed gradient G and its summed Hessian H.
   They stand for its loss as the quadratic with gradient G + H(θ − θ̄). Over a long run the G
   cancel, and the minimiser is the average of the iterates; over a short one they correct it for
   the rows that the chains have not yet absorbed.
4. A row that is too unusual for a gradient step (a rare level, an outlier) is kept with the pilot.
5. The estimate minimises the kept rows' loss plus the quadratics. Whenever the rows double, the
   chains restart from it and the whitening is renewed.

Everything happens at multiples of `BLOCK` rows, so the caller's chunks cannot change the answer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from saib.base import checks
from saib.base.checks import Array, Indices
from saib.base.errors import SaibError
from saib.base.jit import kernel
from saib.engine.loop import Chains, compiled
from saib.engine.steps import Decay
from saib.inference import extrapolation
from saib.inference.tracker import Tracker
from saib.regression import pilot
from saib.regression.losses import Loss, gradient_step

BLOCK = 4096
GROUP = 32
"""Rows are averaged in groups of this many before they are tracked."""
_MULTIPLES = np.array([1.0, 2.0])  # of the step
_WEIGHTS = extrapolation.weights(_MULTIPLES)
_POWER = 0.75
_ROWS_PER_TERM, _INFORMATION_PER_TERM = 40, 10  # that the pilot grows to
_GAIN = 0.15  # keep a row whose own residual one step would shrink by more than this share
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
    # For each group of rows: its mean of −gradient at `centre`, less `shift`; then of x and y.
    tracker: Tracker
    shift: Array
    overflow: int = 0  # rows that should have been kept, when there was no room
    restarted: int = 0  # `seen` at the last restart
    due: int = 0  # the number of kept rows that forces the next
    curvature: float = 0.0  # a typical row's, for unit weight
    dispersion: float = 0.0  # a typical squared slope over a typical curvature
    root: Array = field(default_factory=lambda: np.empty(0))  # the chains run on θ = root @ φ
    states: Array = field(default_factory=lambda: np.empty(0))  # their φ, slope and curvature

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
        means = _group_means(kept)[:, :-1]
        tracker.update(np.column_stack([np.zeros((len(means), dim)), means]))
        sums = np.zeros((dim, dim))
        places = np.arange(n, dtype=np.int64)
        state = basis, rank, n, float(ridge.hessian[0, 0]), ridge.centre, kept, places, n
        model = cls(loss, *state, theta, sums, sums.copy(), tracker, np.zeros(dim))
        if not last:
            model._restart()
        return model

    @property
    def dim(self) -> int:
        return len(self.basis)

    def solve(self, tolerance: float) -> Array:
        """Move `centre` to the estimate, and return the Hessian of all rows."""
        summary = self.tracker.summarise()
        rows = summary.n * GROUP
        ridge = pilot.Quadratic(self.ridge * np.eye(self.dim), self.anchor)
        pull = rows * (summary.average[: self.dim] + self.shift) - ridge.gradient(self.centre)
        rest = pilot.Quadratic(self.hessian + ridge.hessian, self.centre, pull)
        theta, hessian = pilot.minimise(self.loss, self.kept, rest, self.centre, tolerance)
        self.shift = self.shift - self.hessian @ (theta - self.centre) / rows
        self.centre = theta
        return hessian

    def absorb(self, rows: Array) -> None:
        """Take a block, or the shorter one that ends the stream."""
        if self.seen >= 2 * self.restarted or len(self.kept) >= self.due:
            self._restart()
        dim, loss = self.dim, self.loss
        if loss.name == "quantile":
            loss = replace(loss, width=loss.width * (self.pilot_rows / self.seen) ** (1 / 3))
        samples = _transformed(rows, self.basis @ self.root)
        z, back = samples[:, :-2], np.linalg.inv(self.root)
        moments = _group_means(samples)
        start = back @ self.centre
        step = Decay(dim ** (_POWER - 1), _POWER)
        self._set_aside(rows, samples, start, step.sizes(self.seen, 1)[0])

        steps = [step.times(multiple) for multiple in _MULTIPLES]
        chains = Chains(compiled(gradient_step), loss.params, steps, self.states[0], np.inf)
        chains.thetas, chains.done = self.states, self.seen
        path = chains.advance(samples)
        iterates, gradients = _extrapolated(path, samples, start, _WEIGHTS)
        hessian = pilot.gram(z, np.sqrt(path[0, :, -1]))
        pulls = iterates @ hessian / len(rows) - gradients
        tracked = [pulls @ back - self.shift, moments[:, :dim] @ back, moments[:, dim]]
        self.tracker.update(np.column_stack(tracked))
        self.hessian += back @ hessian @ back
        self.outer += back @ pilot.gram(z, path[0, :, -2]) @ back
        self.seen += len(rows)

    def _restart(self) -> None:
        hessian = self.solve(tolerance=1.0)
        slopes, curvatures = self.loss.derivatives(self.kept[:, :-2] @ self.centre, self.kept)
        first = slice(self.pilot_rows)
        total = curvatures[first].sum() + self.ridge
        self.curvature = total / self.kept[first, -1].sum()
        self.dispersion = slopes[first] @ slopes[first] / total
        self.root = pilot.power(hessian / self.seen, -0.5)
        start = np.append(np.linalg.solve(self.root, self.centre), [0.0, 0.0])
        self.states = np.tile(start, (len(_MULTIPLES), 1))
        self.restarted, self.due = self.seen, len(self.kept) * 5 // 4

    def _set_aside(self, rows: Array, samples: Array, start: Array, step: float) -> None:
        """Keep the unusual rows, and hide them from the chains by a weight of zero."""
        z = samples[:, :-2]
        lengths = np.einsum("ij,ij->i", z, z)
        slopes, curvatures = self.loss.derivatives(z @ start, samples)
        typical = self.curvature * samples[:, -1]
        gains = step * lengths * (np.maximum(curvatures, typical) if self.loss.linked else typical)
        decisive = slopes**2 * lengths > _INFLUENCE * self.dispersion * self.seen
        unusual = np.flatnonzero((gains > _GAIN) | decisive)
        chosen, left = np.split(unusual, [max(capacity(self.dim) - len(self.kept), 0)])
        self.overflow += int((gains[left] > 1).sum())
        if len(chosen):
            self.kept = np.concatenate([self.kept, _transformed(rows[chosen], self.basis)])
            self.places = np.concatenate([self.places, self.seen + chosen])
            samples[chosen, -1] = 0.0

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
        shapes |= dict.fromkeys(["basis", "hessian", "outer", "root"], square)
        shapes |= dict.fromkeys(["anchor", "centre", "shift"], (dim,))
        shapes["states"] = (len(_MULTIPLES), dim + 2)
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
def _group_means(rows: Array) -> Array:
    """A short last group counts as padded with zeros."""
    means = np.zeros((-(-len(rows) // GROUP), rows.shape[1]))
    for t in range(len(rows)):
        for i in range(rows.shape[1]):
            means[t // GROUP, i] += rows[t, i] / GROUP
    return means


@kernel
def _extrapolated(path: Array, samples: Array, start: Array, weights: Array) -> Array:
    """Group means of the two chains' combined iterate, less `start`, and of their gradient."""
    dim = len(start)
    means = np.zeros((2, -(-len(samples) // GROUP), dim))
    small, large = weights[0] / GROUP, weights[1] / GROUP
    for t in range(len(samples)):
        iterate, gradient = means[0, t // GROUP], means[1, t // GROUP]
        slope = small * path[0, t, dim] + large * path[1, t, dim]
        for i in range(dim):
            iterate[i] += small * (path[0, t, i] - start[i]) + large * (path[1, t, i] - start[i])
            gradient[i] += slope * samples[t, i]
    return means
