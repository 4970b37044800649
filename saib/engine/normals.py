"""Standard normal draws, which are most of the cost of a study.

This is the ziggurat method of Marsaglia and Tsang. The area under the density is cut into 256
layers of equal area. One uniform number picks a layer and a signed point in it, which is nearly
always under the curve. No branch depends on the sign, and the generator is inlined, which makes
it several times faster than NumPy's version.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from saib.base.checks import Array
from saib.base.jit import kernel

_LAYERS = 256
_TAIL = 3.6541528853610088  # where the tail must begin for the top layer to close


def _edges() -> Array:
    """The half-width of each layer. The lowest is widened to hold the tail's area too."""
    height = math.exp(-(_TAIL**2) / 2)
    area = _TAIL * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    edges = [area / height, _TAIL]
    while len(edges) < _LAYERS:
        height += area / edges[-1]
        edges.append(math.sqrt(-2 * math.log(height)))
    return np.array([*edges, 0.0])


_EDGES = _edges()
_HEIGHTS = np.exp(-(_EDGES**2) / 2)


def normals(rng: np.random.Generator) -> Callable[[int], Array]:
    """A function that returns the next k draws, which do not depend on how they are asked for."""
    return partial(_draw, rng.bit_generator.random_raw(4))


@register_jitable(forceinline=True)
def uniform(state: Any) -> tuple[float, Any]:
    """One step of SFC64, as NumPy defines it. Inlined, its four words stay in registers."""
    a, b, c, counter = state
    word = a + b + counter
    rotated = c << np.uint64(24) | c >> np.uint64(40)
    state = b ^ b >> np.uint64(11), c + (c << np.uint64(3)), rotated + word, counter + np.uint64(1)
    return np.int64(word >> np.uint64(11)) * 2.0**-53, state


@kernel
def _draw(words: Any, count: int) -> Array:
    state = words[0], words[1], words[2], words[3]
    out, filled = np.empty(count), 0
    while filled < count:
        u, state = uniform(state)
        layer = np.uint8(u * _LAYERS)
        x = (2 * (u * _LAYERS - layer) - 1) * _EDGES[layer]
        if abs(x) >= _EDGES[layer + 1]:
            u, state = uniform(state)
            low, high = _HEIGHTS[layer], _HEIGHTS[layer + 1]
            if (
                layer == 0
            ):  # Marsaglia's tail: propose √(tail² + 2E), and keep it with chance tail/x
                while True:
                    v, state = uniform(state)
                    far = np.sqrt(_TAIL**2 - 2 * np.log1p(-u))
                    if v * far < _TAIL:
                        break
                    u, state = uniform(state)
                x = np.copysign(far, x)
            elif low + u * (high - low) > np.exp(-x * x / 2):
                continue
        out[filled] = x
        filled += 1
    words[0], words[1], words[2], words[3] = state
    return out
