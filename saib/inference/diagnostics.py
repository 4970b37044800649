"""Choose a burn-in, and find the reasons not to trust an interval. All of it reads the blocks."""

import enum
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from saib.base.checks import Array, Indices
from saib.base.jit import brief
from saib.inference import spectrum
from saib.inference.methods import Spread
from saib.inference.summary import FEWEST, Summary


class Flag(enum.IntFlag):
    """A reason not to trust the interval of one coordinate."""

    CONSTANT = enum.auto()
    NEGATIVE = enum.auto()
    DRIFT = enum.auto()
    START = enum.auto()
    SHORT = enum.auto()
    WINDOW = enum.auto()
    HEAVY = enum.auto()
    BIAS = enum.auto()


ADVICE = {
    Flag.CONSTANT: "No interval for {}: the path is constant there, which tells nothing of error.",
    Flag.NEGATIVE: "No interval for {}: the variance estimate is negative or zero. "
    'Use method="auto" or "random_scaling".',
    Flag.DRIFT: "The path is still drifting or growing in {}. Run for longer; if it grows, "
    "lower the step.",
    Flag.START: "The drift from the starting point shifts the average of {}. Set burn_in, "
    'or use method="auto".',
    Flag.SHORT: "The run is too short for {}: it spans only a few relaxation times. "
    "Run for longer, or raise the step.",
    Flag.WINDOW: "The method's window is too short for the relaxation time of {}, so the interval "
    'is too narrow. Run for longer, or use method="auto".',
    Flag.HEAVY: "The path is heavy-tailed in {}: one excursion dominates, and the variance may be "
    "infinite. Lower the step, or look for outliers.",
    Flag.BIAS: "After extrapolation the bias of {} may be as large as the interval. Lower the "
    "step, or check the order of the bias.",
}
_CONSTANT, _NEGATIVE, _DRIFT, _START, _SHORT, _WINDOW, _HEAVY, _BIAS = (int(flag) for flag in Flag)

RELAXATIONS_IN_TRANSIENT = 8
SHORTEST = 100  # iterates
LOWEST_CORNER = 3.5  # about ten relaxation times in the run
TREND = 20.0  # an F(1, 16) ratio passes this once in 2,600 runs
GROWTH = 25.0  # of the variance, from the second quarter of the run to the last
JUMP = 40.0  # the largest squared move between blocks, over the mean of the others


class Health(NamedTuple):
    """What the path says of itself, for each coordinate and whatever the method."""

    relaxation: Array  # in iterates
    effective: Array  # the number of independent iterates with as precise an average
    flags: Indices

    def judge(self, spread: Spread) -> tuple[Array, Indices]:
        """A method's variance, NaN where it gives no interval, and the flags with its own."""
        return _judge(spread.variance, spread.memory, self.relaxation, self.flags)


def settled(summary: Summary) -> Summary:
    """The summary without its transient, which is at most the first half.

    A long transient reveals a slow mode, even one that faster noise hides in the spectrum.
    """
    blocks, transient = summary.n // summary.size, _transient(summary.full)
    slowest = max(summary.slowest, (transient - 1) * summary.size / RELAXATIONS_IN_TRANSIENT)
    return replace(summary.cut(min(transient, blocks // 2, blocks - FEWEST)), slowest=slowest)


def examine(summary: Summary) -> Health:
    """Diagnose the iterates that are averaged."""
    tail = settled(summary)
    means, offset = tail.full, tail.offset
    fit = spectrum.fit(means, tail.slowest / tail.size)
    health = Health(
        *_examine(
            summary.full,
            summary.squares[:, : summary.n // summary.size].copy(),
            means.shape[1],
            tail.size,
            summary.n,
            tail.origin + offset,
            summary.offset - offset,
            *fit,
        )
    )
    if summary.chains is not None:
        health.flags[_biased(summary, fit)] |= _BIAS
    return health


def _biased(summary: Summary, fit: spectrum.Fit) -> np.ndarray:
    """Whether the chains disagree with the extrapolated average by too much to trust it."""
    assert summary.chains is not None and summary.powers is not None
    chains, powers = summary.chains[:, :, : summary.n // summary.size], summary.powers
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant coordinate gives 0/0
        if len(chains) == 2:  # only the bias that was removed can be seen: take a fifth as left
            gap, factor = chains[0], 0.2
        else:  # the gap to the answer from the two smaller steps
            gap = (powers[1] * chains[0] - powers[0] * chains[1]) / (powers[1] - powers[0])
            # If the bias shrinks as the root of what was assumed, six times the gap is left.
            ratios = [np.divide(*np.diff(x, axis=0)[::-1]) for x in (powers**0.5, powers)]
            factor = np.interp(np.divide(*np.diff(chains.mean(2), axis=0)[::-1]), ratios, [6, 1])
        error = np.sqrt(fit.variance / gap.shape[1])
        noise = np.sqrt(spectrum.fit(gap).variance / gap.shape[1])
        left = factor * (np.abs(gap.mean(axis=1)) - 2 * noise) / error
    # At small steps the chains share their slow noise. If they do not, the step is too large for
    # the noise's memory, and the gap can be small by accident.
    slow = int(np.clip(fit.corner.min() / 4, 4, 24))
    apart = spectrum.periodogram(chains[-1] - chains[0], slow).mean(axis=1) > 3 * fit.variance
    # Where the expansion fails grossly in one coordinate, it is no guide in the others.
    return (left > 1) | (left > 4).any() | (apart & (fit.corner > 16)).any()


@brief
def _moments(values: Array) -> tuple[float, float]:
    mean = square = 0.0
    for value in values:
        mean += value - values[0]
    mean = values[0] + mean / len(values)
    for value in values:
        square += (value - mean) ** 2
    return mean, square / len(values)


@brief
def _transient(means: Array) -> int:
    """The blocks that the slowest coordinate needs to forget its start.

    That is half as long again as it takes to cross its final level, and longer while it still
    swings far more widely than it does at the end.
    """
    blocks, longest = means.shape[1], 0
    for row in means:
        level, variance = _moments(row[blocks // 2 :])
        crossing = 1
        while crossing < blocks and (row[crossing] - level) * (row[0] - level) > 0:
            crossing += 1
        length = crossing + crossing // 2
        while 2 * length < blocks:
            mean, swing = _moments(row[length : 2 * length + 4])
            if not swing + (mean - level) ** 2 > 9 * variance:
                break
            length *= 2
        longest = max(longest, length)
    return longest


@brief
def _examine(
    means: Array,
    squares: Array,
    blocks: int,
    size: int,
    n: int,
    average: Array,
    shift: Array,
    variance: Array,
    dof: Array,
    corner: Array,
    trend: Array,
) -> tuple[Array, Array, Indices]:
    """The last `blocks` are the settled ones, and `shift` is what the others add to θ̄."""
    dim, kept, quarter = len(means), blocks * size, means.shape[1] // 4
    second = slice(quarter, 2 * quarter)
    relaxation, effective = np.full(dim, np.nan), np.full(dim, np.nan)
    flags = np.zeros(dim, np.int64)
    for i in range(dim):
        row, within = means[i, -blocks:], squares[i, -blocks:]
        stationary = _variance(row, within, size)
        if stationary <= (4e-16 * average[i]) ** 2:  # nothing but rounding
            flags[i] = _CONSTANT
            continue
        long_run = size * variance[i]
        effective[i] = n * stationary / long_run
        relaxation[i] = long_run / (2 * stationary)
        if corner[i] < min(blocks, spectrum.WIDEST) / 2:  # the blocks resolve the slowest mode
            relaxation[i] = max(relaxation[i], kept / (np.pi * corner[i]))

        early = _variance(means[i, second], squares[i, second], size)
        late = _variance(row[-quarter:], within[-quarter:], size)
        if trend[i] > TREND or late > GROWTH * early or early > GROWTH**2 * late:
            flags[i] |= _DRIFT
        if n < SHORTEST or corner[i] < LOWEST_CORNER:
            flags[i] |= _SHORT
        # The shift has a sampling error of its own, which grows with the share that is dropped.
        allowed = np.sqrt(long_run / n) * (1 + 2 * np.sqrt(max(n / kept - 1, 0)))
        if abs(shift[i]) > allowed and not flags[i]:
            flags[i] |= _START
        largest = total = 0.0
        lag = max(min(32 // size, blocks // 8), 1)  # one update's move is far from normal
        for b in range(lag, blocks):
            move = (row[b] - row[b - lag]) ** 2
            largest, total = max(largest, move), total + move
        if largest * (blocks - lag - 1) > JUMP * (total - largest):
            flags[i] |= _HEAVY
    return relaxation, effective, flags


@brief
def _variance(means: Array, squares: Array, size: int) -> float:
    """The variance of the iterates in some full blocks."""
    return _moments(means)[1] + _moments(squares)[0] / size


@brief
def _judge(
    variance: Array, memory: float, relaxation: Array, flags: Indices
) -> tuple[Array, Indices]:
    variance, flags = variance.copy(), flags.copy()
    for i in range(len(flags)):
        if flags[i] & _CONSTANT:
            variance[i] = np.nan
        elif not 0 < variance[i] < np.inf:
            variance[i] = np.nan
            flags[i] |= _NEGATIVE
        elif relaxation[i] > memory and not flags[i] & _SHORT:
            flags[i] |= _WINDOW
    return variance, flags
