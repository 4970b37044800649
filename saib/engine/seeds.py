"""One random stream for each replication, whichever worker runs it."""

from typing import Any

import numpy as np

from saib.base import checks


def entropy(seed: Any) -> int:
    """The seed as a whole number: a fresh one for None, and a drawn one for a Generator."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**63))
    return checks.count(seed, "seed", least=0)


def stream(seed: int, replication: int = 0) -> np.random.Generator:
    """The generator of one replication. SFC64 is the fastest of NumPy's."""
    sequence = np.random.SeedSequence(seed, spawn_key=(replication,))
    return np.random.Generator(np.random.SFC64(sequence))
