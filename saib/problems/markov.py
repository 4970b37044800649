"""The random outcomes Z_1, Z_2, … that drive a linear problem: independent, or a Markov chain."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy.sparse import csgraph

from saib.base.checks import Array, Indices
from saib.base.jit import kernel
from saib.problems.base import Sampler


@dataclass(frozen=True)
class Draws:
    """A stationary chain of outcomes, which remembers its past through a state.

    Outcome z can occur only in the state `origin[z]`, and the state after it has the law
    `jump[end[z]]`. Independent draws have one state. TD has far fewer states than outcomes, and
    exact answers cost the cube of their number. Outcomes are sorted by origin.
    """

    probabilities: Array
    origin: Indices
    end: Indices
    jump: Array

    @classmethod
    def independent(cls, probabilities: Array) -> Self:
        zeros = np.zeros(len(probabilities), dtype=np.int64)
        return cls(probabilities, zeros, zeros, np.ones((1, 1)))

    @property
    def states(self) -> int:
        return self.jump.shape[1]

    @cached_property
    def law(self) -> Array:
        """The stationary law of the state."""
        return np.bincount(self.origin, self.probabilities).astype(np.float64)

    @cached_property
    def chances(self) -> Array:
        """The probability of each outcome, given its origin."""
        return self.probabilities / self.law[self.origin]

    def blocks(self, left: Array, right: Array) -> Array:
        """E[left(Z) right(Z)'; the next state is t | the state is s], at index [t, s]."""
        out = np.empty((self.states, self.states, left.shape[1], right.shape[1]))
        for s in range(self.states):
            z = self.origin == s
            weights = self.jump[self.end[z]].T * self.chances[z]
            out[:, s] = (weights[:, None] * left[z].T) @ right[z]
        return out

    def sampler(self, rng: np.random.Generator, sd: float = 0.0) -> Sampler:
        """Rows (z, an N(0, sd²) draw), starting from the stationary law."""
        state = rng.choice(self.states, 1, p=self.law) if self.states > 1 else self.origin[:1]
        return partial(_walk, rng, state.copy(), *self._tables, self.end, sd)

    @cached_property
    def _tables(self) -> tuple[Indices, Array, Array]:
        first = np.searchsorted(self.origin, np.arange(self.states + 1))
        within = [part.cumsum() for part in np.split(self.chances, first[1:-1])]
        onward = np.ascontiguousarray(self.jump).cumsum(axis=1)
        return first, np.concatenate([part / part[-1] for part in within]), onward / onward[:, -1:]


def closed_classes(transition: Array) -> list[Indices]:
    """The smallest sets of states that the chain never leaves."""
    count, labels = csgraph.connected_components(transition > 0, connection="strong")
    before, after = labels[np.array(np.nonzero(transition))]
    closed = np.setdiff1d(np.arange(count), before[before != after])
    return sorted((np.flatnonzero(labels == label) for label in closed), key=min)


def stationary_law(transition: Array) -> Array:
    """The stationary law of an irreducible chain, by Grassmann, Taksar & Heyman (1985).

    It never subtracts, so a rare state keeps its relative accuracy, and stays above zero.
    """
    law = np.ones(len(transition))
    _eliminate(np.array(transition, order="C"), law)
    return law


@kernel
def _eliminate(P: Array, law: Array) -> None:
    for last in range(len(P) - 1, 0, -1):
        leaving = 0.0
        for j in range(last):
            leaving += P[last, j]
        for i in range(last):
            P[i, last] = share = P[i, last] / leaving
            for j in range(last):
                P[i, j] += share * P[last, j]
    for j in range(1, len(P)):
        arriving = 0.0
        for i in range(j):
            arriving += law[i] * P[i, j]
        law[j] = arriving
        for i in range(j + 1):  # The first j summed to 1, and the first j + 1 now do.
            law[i] /= 1 + arriving


@kernel
def _walk(
    rng: np.random.Generator,
    state: Indices,
    first: Indices,
    within: Array,
    onward: Array,
    end: Indices,
    sd: float,
    count: int,
) -> Array:
    samples, s = np.zeros((count, 2)), state[0]
    for t in range(count):
        z = first[s]
        if first[s + 1] > z + 1:
            z = _search(within, z, first[s + 1] - z, rng.random())
        if len(first) > 2:
            s = _search(onward[end[z]], 0, len(first) - 1, rng.random())
        samples[t, 0] = z
        if sd > 0:
            samples[t, 1] = sd * rng.standard_normal()
    state[0] = s
    return samples


@kernel
def _search(cumulative: Array, low: int, length: int, u: float) -> int:
    """The first entry above u. Bisection with no branch, since u cannot be predicted."""
    while length > 1:
        half = length // 2
        low += half * (cumulative[low + half - 1] <= u)
        length -= half
    return low
