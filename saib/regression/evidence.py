"""What a finished pass says of its own error: a path to summarise, and reasons for doubt.

The path has one term for each row: the estimate plus n H⁻¹ times the row's pull on it. These are
the iterates with their known relaxation undone, so on shuffled rows they are uncorrelated.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.inference import spectrum
from saib.inference.report import listing
from saib.inference.result import Caution
from saib.inference.summary import Summary
from saib.regression import pilot
from saib.regression.onepass import GROUP, OnePass

SINGLES = 256
"""The sandwich's last columns are this many single rows: those of most influence."""
_FEWEST_ROWS = 15  # in effect, behind a coefficient
_LARGEST_SHARE = 0.5  # of a coefficient's variance: the square of one row's effect on it
_FALSE_ALARM = 1e-3  # of the test of order, on a shuffled stream
_TIES = 0.005  # the chance that two rows have the same outcome


def assess(model: OnePass, names: pd.Index, shuffled: bool) -> tuple[Summary, list[Caution]]:
    """The summary in the user's units, and the warnings. `model` is used up."""
    empty = _refuse_collinear(model, names, allow_empty=not shuffled)
    inverse = pilot.power(model.solve(tolerance=1e-5), -1)
    x, n = model.kept[:, :-2], model.seen
    slopes, curvatures = model.loss.derivatives(x @ model.centre, model.kept)
    reach = model.basis @ inverse  # from a gradient to the move of the coefficients
    moves = x @ reach.T
    leverages = curvatures * np.einsum("ij,ij->i", x @ inverse, x)
    # A row's residual understates its error by as much as the row has pulled the fit.
    slack = np.maximum(1 - leverages, 1e-6)
    errors = slopes / np.sqrt(slack)
    squares = (moves * errors[:, None]) ** 2
    variance = squares.sum(axis=0) + np.einsum("ij,ij->i", reach @ model.outer, reach)
    shares = squares / np.where(variance > 0, variance, np.inf)
    singles = np.argsort(shares.max(axis=1))[-SINGLES:]
    others = errors.copy()
    others[singles] = 0.0
    bulk = reach @ pilot.power(model.outer + pilot.gram(model.kept, others), 0.5)
    padding = np.zeros((model.dim, SINGLES - len(singles)))
    sandwich = np.sqrt(n) * np.hstack([bulk, padding, moves[singles].T * errors[singles]])
    summary = replace(_path(model, slopes, n * reach), sandwich=sandwich)

    nominal = np.einsum("ij,ij->i", reach, model.basis)  # the variance if the model is right
    loose = model.ridge * np.einsum("ij,ij->i", reach, reach) > 1e-3 * nominal
    few = ((moves**2 * curvatures[:, None] / nominal) ** 2).sum(axis=0) > 1 / _FEWEST_ROWS
    # Without one row, how far would a coefficient move, and how much would its variance grow?
    shifted = (shares / slack[:, None]).max(axis=0) > _LARGEST_SHARE
    decided = shifted | ((moves**2 * (curvatures / slack)[:, None]).max(axis=0) > nominal)
    cautions = [
        Caution(message.format(listing(names[flags])), np.flatnonzero(flags).tolist())
        for flags, message in [
            (empty, "No interval for {}: that column has been 0 in every row so far."),
            (
                loose & ~empty,
                "The rows do not determine {}, so ignore that estimate and its interval. Most "
                "often a column separates the outcomes, as a dummy does that is 1 only where y "
                "is 1 (or only where it is 0). Merge or drop it.",
            ),
            (
                (few | decided) & ~loose,
                "One row or a few decide {}, so the interval may be wrong. Look for outliers, "
                "very large weights and rare levels.",
            ),
        ]
        if flags.any()
    ]
    if empty.any():
        summary = summary.transform(np.diag(1.0 * ~empty))
    return summary, cautions + list(_doubts(model, summary, shuffled))


def _path(model: OnePass, slopes: Array, reach: Array) -> Summary:
    pulls, n = -slopes[:, None] * model.kept[:, :-2], model.seen
    if model.pilot_rows == n:
        path = Summary.of((pulls - pulls.mean(axis=0)) @ reach.T)
        return replace(path, origin=path.origin + model.basis @ model.centre)
    groups = model.tracker.summarise()
    counts = groups.counts * GROUP
    streamed = np.clip(counts.cumsum() - model.pilot_rows, 0, counts)
    sums = (groups.means + groups.origin[:, None])[: model.dim] * counts
    sums += np.outer(model.shift, streamed)
    size = groups.size * GROUP
    blocks, starts = np.unique(model.places // size, return_index=True)
    sums[:, blocks] += np.add.reduceat(pulls, starts).T
    path = Summary(n, size, model.basis @ model.centre, sums, np.zeros_like(sums))
    return replace(path, means=reach @ (sums / path.counts - sums.sum(axis=1, keepdims=True) / n))


def _doubts(model: OnePass, summary: Summary, shuffled: bool) -> Iterator[Caution]:
    if not shuffled and _ordered(model, summary):
        yield Caution(
            "The rows drift along the stream, or neighbours are alike: they are not in random "
            "order, so the estimates and the intervals may be wrong. Shuffle them first. saib.fit "
            "does so for a whole table, and DuckDB for a file, with ORDER BY random()."
        )
    if model.overflow:
        yield Caution(
            f"{model.overflow:,} rows were too unlike the earlier ones for a gradient step, and "
            "there was no room to keep them. Shuffle the rows, merge rare levels, or transform "
            "heavy-tailed columns."
        )
    y, loss = model.kept[: model.pilot_rows, -2], model.loss
    shares = np.unique(y, return_counts=True)[1] / len(y)
    if np.ptp(model.kept[:, -2]) == 0:  # a row that differed would have been kept
        yield Caution("The outcome is the same in every row, which tells nothing of error.")
    elif loss.name == "quantile" and shares @ shares - 1 / len(y) > _TIES:
        yield Caution(
            "The outcome has many ties. An exact quantile fit may then stick to tied values, "
            "where this one passes between them, and its intervals may miss by a fraction of "
            "the gap. Add uniform noise as wide as the gap, to ask for a smooth quantile."
        )
    elif loss.name == "huber" and shares.max() > 0.5 and loss.width < y.std() / 10:
        yield Caution(
            "Most outcomes are ties and Huber's threshold is tiny, so the fit says little of the "
            "others. Give a larger threshold=."
        )


def _ordered(model: OnePass, summary: Summary) -> bool:
    """Whether the pulls, the columns or the outcome vary more slowly than shuffled rows would."""
    assert summary.sandwich is not None
    series = [(summary.full, (summary.sandwich**2).sum(axis=1) / summary.size)]
    if model.pilot_rows == model.seen:
        columns = model.kept[:, :-1].T
        series.append((columns, columns.var(axis=1)))
    else:
        groups = model.tracker.summarise()
        columns = groups.full[model.dim :, :-1]  # the last group may be short
        within = groups.squares[model.dim :, : columns.shape[1]].mean(axis=1) / groups.size
        series.append((columns, (columns.var(axis=1) + within) / groups.size))
    chance = _FALSE_ALARM / (3 * (2 * model.dim + 1))
    for k, (values, variance) in enumerate(series):
        # The intercept is constant, but for rounding in its whitened copy.
        powers = spectrum.periodogram(values, 64) / (variance[:, None] + k * 1e-12 + 1e-300)
        for count in (1, 8, 64):  # one outlier at either end can double them all
            if powers[:, :count].sum(axis=1).max() > max(
                special.chdtri(count, chance), 2.2 * count
            ):
                return True
    return False


def _refuse_collinear(model: OnePass, names: pd.Index, allow_empty: bool) -> np.ndarray:
    """Refuse columns that no row tells apart. Return which columns are all zero."""
    free = slice(model.rank, model.dim)
    x = model.kept[:, free]
    values, vectors = np.linalg.eigh(
        x.T @ x + model.hessian[free, free] * pilot.RIDGE / model.ridge
    )
    null = model.basis[:, free] @ vectors[:, values <= 1e-13 * (1 + values.sum())]
    if not null.size:
        return np.zeros(model.dim, dtype=bool)
    # Weigh each column by its size in the pilot, so that its units do not decide if it is named.
    sizes = np.linalg.norm(np.linalg.inv(model.basis), axis=0)
    involved = (np.linalg.qr(null * sizes[:, None])[0] ** 2).sum(axis=1)
    empty = involved > 1 - 1e-9
    tangled = (involved > 1e-16) & ~empty
    if tangled.any():
        raise SaibError(
            f"The columns {names[tangled].tolist()[:20]} are collinear: one is constant or a "
            "combination of the others, so their coefficients cannot be told apart. Drop one, "
            "or any declared level that never appears."
        )
    if empty.all() or not allow_empty:
        raise SaibError(f"The columns {names[empty].tolist()[:20]} are 0 in every row. Drop them.")
    return empty
