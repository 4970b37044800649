"""A policy's values from logged transitions, by averaged TD(0) with no tuning.

TD(0) seeks the θ at which E φδ = 0, where δ = r + γφ'·θ − φ·θ. The log first gives
Ā = mean φ(φ − γφ')ᵀ, Σ = mean φφᵀ, and the root of its own mean update, which is least-squares TD.
From there the chains follow the log in order::

    θ ← θ + η Ā⁻¹φ δ / (1 + η φᵀΣ⁻¹φ).

The gain Ā⁻¹ leaves the solution as it is. It removes the features' units, and makes every direction
forget at the same rate whatever the discount. The divisor keeps a rare state from overshooting.
Three steps are extrapolated, because both that divisor and Markov noise distort a constant step.
Their path gives the interval's length and the diagnostics. It is centred on the root, which differs
from its average only by the bias that is left and by the updates not yet worked off.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import DivergenceError, SaibError
from saib.engine.loop import RUNAWAY, Chains, chunk_rows, compiled
from saib.engine.steps import Decay
from saib.inference import diagnostics, extrapolation, methods
from saib.inference.report import listing
from saib.inference.result import Caution, Result
from saib.inference.summary import LARGEST, Summary
from saib.inference.tracker import Tracker

MAX_FEATURES = 1_000
_FEWEST, _FEWEST_PER_FEATURE = 200, 20
_RELAXATIONS = 1_200  # of the fastest chain, in the whole log
_SPANS = 50  # the fewest relaxation times of the environment itself
_VISITS = 30  # a state that was seen less often is rare
_DECIDING = 8  # the fewest transitions that a variance may rest on


def fit_transitions(
    features: Any,
    rewards: Any,
    next_features: Any,
    terminated: Any,
    discount: float,
    *,
    method: methods.MethodLike = "auto",
    **options: Any,
) -> Result:
    """Intervals for the weights θ of TD's value function φ·θ, for the policy that made the log.

    `result.linear_combination(rows)` gives them for the values of states with those features.

    Parameters
    ----------
    features, next_features
        (n, d) arrays or DataFrames, in the order in which the transitions happened. No intercept
        is added. With `np.eye(S)[states]`, θ is the table of values.
    rewards
        (n,).
    terminated
        (n,) booleans, or None if no episode ends. True means that no reward can follow, and that
        row of `next_features` is not read. An episode that was only cut off, as by a time limit,
        is False, with the features of the state that it had reached.
    method, options
        As in `saib.infer`.

    Examples
    --------
    >>> states = np.random.default_rng(0).integers(2, size=100_001)
    >>> here, there = np.eye(2)[states[:-1]], np.eye(2)[states[1:]]
    >>> fit_transitions(here, states[:-1], there, None, discount=0.5).params.round(1).tolist()
    [0.5, 1.5]
    """
    name, estimator = methods.resolve(method, **options)
    log = _Log.of(features, rewards, next_features, terminated, discount)
    system = _System.of(log)
    step, thin = _survey(log, system)
    summary = _run(log, system, step)
    doubts = {
        "No transition visits {}, so nothing is known there. Leave them out of features.": (
            ~system.used
        ),
        "Only a few transitions decide {}: a rare state, a rare reward or an outlier. Log more "
        "transitions, or use coarser features.": thin,
    }
    cautions = [
        Caution(message.format(listing(log.names[which])), np.flatnonzero(which).tolist())
        for message, which in doubts.items()
        if which.any()
    ]
    notes = [
        f"TD(0) with discount {log.discount:g}; {log.ends.sum():,} episodes ended. The intervals "
        "are for TD's solution, which is the true value only if the features can express that.",
        "The step is set from the log: a warning about the run calls for more transitions.",
    ]
    cautions += _off_policy(system) + _slow(log, system) + _time_limit(log, system)
    return Result(summary, name, estimator, names=log.names, notes=notes, cautions=cautions)


@dataclass(frozen=True)
class _Log:
    here: Array
    rewards: Array
    there: Array
    ends: np.ndarray
    discount: float
    names: pd.Index

    @classmethod
    def of(cls, features: Any, rewards: Any, following: Any, ends: Any, discount: Any) -> Self:
        discount = checks.number(discount, "discount")
        if not 0 <= discount < 1:
            raise SaibError(f"discount must be at least 0 and below 1, not {discount:g}.")
        here, there = checks.floats(features, "features"), checks.floats(following, "next_features")
        if here.ndim != 2 or not here.shape[1] or there.shape != here.shape:
            raise SaibError(
                f"features and next_features must both have shape (n, d), not {here.shape} and "
                f"{there.shape}. For numbered states, give np.eye(S)[states]."
            )
        n, dim = here.shape
        names = pd.Index(getattr(features, "columns", range(dim)))
        others = list(getattr(following, "columns", names))
        if others != list(names) and set(others) == set(names):
            raise SaibError("next_features has the columns of features in another order. Sort it.")
        if dim > MAX_FEATURES:
            raise SaibError(f"There are {dim:,} features, and the limit is {MAX_FEATURES:,}.")
        if n < (fewest := max(_FEWEST, _FEWEST_PER_FEATURE * dim)):
            raise SaibError(
                f"There are {n:,} transitions, and {dim:,} features need at least {fewest:,}. "
                "Log more, or use fewer features."
            )
        ends = np.zeros(n) if ends is None else checks.finite(ends, "terminated", (n,))
        if not np.isin(ends, (0, 1)).all():
            raise SaibError("terminated must be True or False (1 or 0) for each transition.")
        rewards = checks.floats(rewards, "rewards")
        if rewards.shape != (n,):
            raise SaibError(f"rewards must have shape ({n},), like the rows, not {rewards.shape}.")
        return cls(here, rewards, there, ends == 1, discount, names)

    def chunks(self) -> Iterator[tuple[slice, Array, Array]]:
        """The places of some rows, their φ, and their φ − γφ'."""
        size = max(chunk_rows(4 * len(self.names)), 256)
        for first in range(0, len(self.here), size):
            rows = slice(first, first + size)
            difference = self.there[rows].copy()
            difference[self.ends[rows]] = 0.0
            with np.errstate(invalid="ignore"):  # infinities are refused by the first reader
                difference *= -self.discount
                difference += self.here[rows]
            yield rows, self.here[rows], difference


@dataclass(frozen=True)
class _System:
    """The log's mean update. Matrices are zero in the features that it never visits."""

    used: np.ndarray
    scales: Array  # each feature's root mean square
    whitening: Array  # W, such that WᵀΣW = I
    whitened: Array  # WᵀĀW
    gain: Array  # Ā⁻ᵀ
    root: Array  # the θ at which the mean update is zero

    @classmethod
    def of(cls, log: _Log) -> Self:
        n, dim = log.here.shape
        covariance, mean_A, mean_b = np.zeros((dim, dim)), np.zeros((dim, dim)), np.zeros(dim)
        reached = np.zeros(dim, dtype=bool)
        for rows, here, difference in log.chunks():
            given = {"features": here, "rewards": log.rewards[rows], "next_features": difference}
            for name, values in given.items():
                if not np.abs(values).max() <= LARGEST:
                    row = rows.start + np.argwhere(~(np.abs(values) <= LARGEST))[0, 0]
                    raise SaibError(
                        f"Row {row} of {name} holds NaN, infinity or a number above {LARGEST:g}. "
                        "Mend it, or drop that transition."
                    )
            covariance += here.T @ here / n
            mean_A += here.T @ difference / n
            mean_b += log.rewards[rows] @ here / n
            reached |= difference.any(axis=0)
        scales = np.sqrt(covariance.diagonal())
        used = scales > 0
        if not used.any():
            raise SaibError("features is zero in every row, so there is nothing to learn.")
        if (reached & ~used).any():
            raise SaibError(
                f"The log reaches {listing(log.names[reached & ~used])} in next_features but never "
                "in features, so their value is unknown and others depend on it. If episodes end "
                "there, set terminated. Otherwise log more transitions."
            )
        scaling = np.eye(dim)[:, used] / scales[used]
        values, vectors = np.linalg.eigh(scaling.T @ covariance @ scaling)
        if (tied := np.abs(vectors[:, values < 1e-12 * values[-1]]).sum(axis=1) > 1e-4).any():
            raise SaibError(
                f"The features are linearly dependent in {listing(log.names[used][tied])}, so the "
                "weights are not unique. Remove one, or centre any that is nearly constant."
            )
        whitening = scaling @ vectors / np.sqrt(values)
        whitened = whitening.T @ mean_A @ whitening
        if np.linalg.eigvals(whitened).real.min() <= 1e-12:
            raise DivergenceError(
                "TD(0) diverges on this log, because the next states are not distributed like the "
                "states. The log is off-policy or too short, or its episodes are cut off early. "
                "Log longer trajectories of the policy itself."
            )
        gain = whitening @ np.linalg.solve(whitened.T, whitening.T)
        return cls(used, scales, whitening, whitened, gain, mean_b @ gain)


def _survey(log: _Log, system: _System) -> tuple[float, np.ndarray]:
    """The largest chain's step, and which weights rest on too few transitions."""
    n, dim = log.here.shape
    leverages, pulls, sums = np.empty(n), np.empty(n), np.zeros((4, dim))
    unit, rank = np.abs(log.rewards).max() or 1.0, len(system.whitened)
    mean, lagged = np.zeros(rank), np.zeros((rank, rank))
    for rows, here, difference in log.chunks():
        whitened, direction = here @ system.whitening, here @ system.gain
        mean += whitened.sum(axis=0) / n
        lagged += whitened[:-1].T @ whitened[1:] * (len(here) / max(len(here) - 1, 1) / n)
        leverages[rows] = np.einsum("ij,ij->i", whitened, whitened)
        pulls[rows] = np.einsum("ij,ij->i", direction, difference)
        errors = ((log.rewards[rows] - difference @ system.root) / unit) ** 2
        squares = (direction * system.scales) ** 2
        sums[:3] += [np.ones(len(here)), leverages[rows] * _VISITS > n, errors] @ squares
        sums[3] += errors**2 @ squares**2
    # A state seen once fits perfectly, so rare states are found without the errors.
    thin = (sums[1] > sums[0] / 5) | (sums[2] ** 2 < _DECIDING * sums[3])
    # The gain is right only on average, so the chains must move more slowly than the states mix.
    gap = 1 - np.linalg.eigvals(lagged - np.outer(mean, mean)).real.max()
    step = np.clip(gap * min(8 / rank, 0.3), 10 / n, _RELAXATIONS / n)
    # An update removes a share of its own δ. It must not overshoot on average, nor at the ends of
    # episodes, which alone pin the level of the values when the discount is near 1.
    while True:
        shares = step * pulls / (1 + step * leverages)
        if shares @ shares <= shares.sum() and shares[log.ends].sum() <= log.ends.sum():
            return step, thin
        step /= 1.25


def _run(log: _Log, system: _System, step: float) -> Summary:
    """The chains hold θ less the root, in units of the rewards over the features."""
    multiples, dim = extrapolation.halvings(True), len(log.names)
    unit, scales = np.abs(log.rewards).max() or 1.0, np.where(system.used, system.scales, 1.0)
    steps = [Decay.of(multiple * step) for multiple in multiples]
    chains = Chains(compiled(_td_step), 0, steps, np.zeros(dim), RUNAWAY / (1 - log.discount))
    trackers = [Tracker(dim) for _ in steps]
    for rows, here, difference in log.chunks():
        samples, whitened = np.empty((len(here), 2 * dim + 2)), here @ system.whitening
        samples[:, :dim], samples[:, dim:-2] = here @ (system.gain * scales), difference / scales
        samples[:, -2] = (log.rewards[rows] - difference @ system.root) / unit
        samples[:, -1] = np.einsum("ij,ij->i", whitened, whitened)
        iterates = chains.advance(samples)
        if chains.diverged.any():
            raise DivergenceError(
                f"TD(0) diverged by transition {chains.diverged.max():,}. Check that the log is in "
                "its own order and of one policy, or log more transitions."
            )
        for tracker, path in zip(trackers, iterates, strict=True):
            tracker.update(path)
    summary = extrapolation.combine_summaries([each.summarise() for each in trackers], multiples)
    summary = replace(summary, origin=-summary.offset, chains=None, powers=None)
    return summary.transform(np.diag(unit / scales), system.root)


def _off_policy(system: _System) -> list[Caution]:
    """If states and next states have one law, then xᵀĀx ≥ (1 − γ) xᵀΣx for every x."""
    if np.linalg.eigvalsh(system.whitened + system.whitened.T)[0] > 0:
        return []
    return [
        Caution(
            "The next states are not distributed like the states: the log is off-policy, or its "
            "episodes are cut off early. Unless the features can express the true values, TD's "
            "solution may be far from them."
        )
    ]


def _slow(log: _Log, system: _System) -> list[Caution]:
    """A slow regime biases every weight, even one whose own path hides it under faster noise."""
    health = diagnostics.examine(Summary.of(np.column_stack([log.rewards, log.here @ system.root])))
    n = len(log.rewards)
    if not ((health.relaxation * _SPANS > n) & (health.effective < n / 3)).any():
        return []
    return [
        Caution(
            "The rewards or the states change slowly along the log, which spans too few of those "
            "changes. If the policy and the environment stayed the same, log more transitions."
        )
    ]


def _time_limit(log: _Log, system: _System) -> list[Caution]:
    """Many episodes stop at the greatest length, at a moment that the features do not foretell."""
    last = np.flatnonzero(log.ends)
    lengths = np.diff(last, prepend=-1)
    longest = lengths.max(initial=0)
    stops = last[lengths == longest]
    if longest < 2 or len(stops) < 5 + 3 * np.sum(lengths == longest - 1):
        return []
    foretold = np.sum((log.here[stops].sum(axis=0) @ system.whitening) ** 2)
    if foretold > len(stops) * len(log.here) / 2:  # R² of the stops on the features
        return []
    return [
        Caution(
            f"{len(stops):,} episodes are terminated after exactly {longest:,} transitions, and "
            "none later. If that is a time limit, set terminated to False there, or the values "
            "will leave out the rewards that would have followed."
        )
    ]


def _td_step(theta: Array, sample: Array, step: float, params: Any) -> None:
    """`sample` is Ā⁻¹φ, then φ − γφ', the TD error at the root, and φᵀΣ⁻¹φ."""
    dim, error = len(theta), sample[-2]
    for i in range(dim):
        error -= sample[dim + i] * theta[i]
    error *= step / (1 + step * sample[-1])
    for i in range(dim):
        theta[i] += error * sample[i]
