"""Regression in one pass: on a stream that can be stopped and resumed, or on a shuffled table."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from tqdm import tqdm

from saib.base import checks, storage
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.engine import seeds
from saib.inference import methods
from saib.regression import evidence, factors, tables
from saib.regression.design import Design, Table, alike
from saib.regression.formula import Terms, callers_names
from saib.regression.losses import Loss
from saib.regression.onepass import BLOCK, OnePass
from saib.regression.result import RegressionResult, guarded

_FEWEST_ROWS, _FEWEST_PER_TERM = 50, 10


class OnlineRegression:
    """A regression that takes rows as they come, in memory that does not grow with them.

    The rows must come in random order; `result` warns if they plainly do not. How they are cut
    into chunks does not matter.

    Parameters
    ----------
    formula
        Such as "y ~ x + np.log(z) + C(group)". It may use the caller's functions. The first 4,096
        complete rows fix its levels and transforms.
    loss
        "squared", "logistic", "poisson", "huber" or "quantile".
    quantile
        The quantile loss's level, 0.5 by default.
    threshold
        Huber's, by default 1.345 robust standard deviations of the pilot's residuals.
    weights
        The name of a column of observation weights.
    levels
        Each column's levels, baseline first, where the first rows may not show them all.

    Examples
    --------
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    >>> model = OnlineRegression("y ~ x")
    >>> model.update(pd.DataFrame({"x": x, "y": 1 + 2 * x + noise}))
    >>> model.result().params.round(1).tolist()
    [1.0, 2.0]
    """

    def __init__(
        self,
        formula: str,
        loss: str = "squared",
        *,
        quantile: float | None = None,
        threshold: float | None = None,
        weights: str | None = None,
        levels: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        if not isinstance(formula, str):
            raise SaibError('formula must be text such as "y ~ x". For arrays use saib.fit_arrays.')
        if not isinstance(weights, str | None):
            raise SaibError("weights must be the name of a column of the table.")
        self.formula, self._weights = formula, weights
        self._loss = Loss.of(loss, quantile, threshold)
        self._levels = factors.declared(levels)
        self._context = callers_names()
        self._terms: Terms | None = None
        self._head = pd.DataFrame()  # the first complete rows, as they came
        self._design: Design | None = None
        self._pending: list[Array] = []  # rows that do not yet fill a block, or the pilot
        self._pass: OnePass | None = None
        self._dropped = 0

    @property
    def nobs(self) -> int:
        """The number of complete rows so far."""
        if self._design is None:
            return len(self._head)
        return sum(map(len, self._pending)) + (self._pass.seen if self._pass else 0)

    def update(self, chunk: Any) -> None:
        """Take a DataFrame or an Arrow batch. A refusal, or Ctrl-C, leaves the model unchanged."""
        frame, draft = tables.as_frame(chunk), self._draft()
        if len(frame):
            draft._update(frame)
            self.__dict__ = draft.__dict__

    def result(self, method: methods.MethodLike = "auto", **options: Any) -> RegressionResult:
        """The fit to the rows so far. It leaves the model as it was.

        `method` is "auto" (the cosine interval, but no shorter than the sandwich), "plug_in" (the
        sandwich), or any that `saib.infer` takes.
        """
        model = self._draft()
        if model._design is None and model._terms and len(model._head):
            model._design = model._new_design(model._terms)
            model._take(model._design.read(model._head))
        return model._finish(_resolve(method, options), shuffled=False)

    def save(self, file: storage.File) -> None:
        """Write the model to `file`, atomically. It holds some of the rows. See `saib.load`."""
        loss, (columns, arrays) = self._loss, tables.packed(self._head)
        settings = {
            "formula": self.formula,
            "loss": loss.name,
            "quantile": loss.quantile,
            "threshold": loss.width or None,
            "weights": self._weights,
            "levels": self._levels,
        }
        header = {"settings": settings, "columns": columns, "dropped": self._dropped}
        header["borrowed"] = list(self._terms.borrowed) if self._terms else []
        if self._design is not None:
            arrays["probe"] = self._probe(self._design)
            arrays["pending"] = np.vstack([arrays["probe"][:0], *self._pending])
        storage.write(
            file, "regression", header, arrays | (self._pass.to_arrays() if self._pass else {})
        )

    @classmethod
    def restore(cls, header: Mapping[str, Any], arrays: Mapping[str, Any], trust: bool) -> Self:
        """The inverse of `save`. Nothing is evaluated until the formula has been checked."""
        model = cls(**header["settings"])
        model._dropped = checks.count(header["dropped"], "The saved count", 0)
        model._head = tables.unpacked(header["columns"], arrays)
        names = list(model._head) or None
        code = header["borrowed"] or Terms(model.formula, names, {}).unusual()
        if code and trust is not True:
            raise SaibError(
                f"The saved formula {model.formula!r} holds code beyond columns and the usual "
                f"transforms: {code}. Loading would run it. If you trust the file, define what it "
                "needs and call saib.load(file, trust=True)."
            )
        if not code:
            model._context = {}
        if undefined := [name for name in header["borrowed"] if name not in model._context]:
            raise SaibError(f"The saved formula uses {undefined}. Define that before loading.")
        if names:
            model._context = {name: model._context[name] for name in header["borrowed"]}
            model._terms = model._parse(model._head)
        if model._terms and "probe" in arrays:
            model._design = model._freeze(model._terms, model._head)
            probe, saved = model._probe(model._design), arrays["probe"]
            if probe.shape != saved.shape or not alike(probe, saved):
                raise SaibError(
                    f"The formula {model.formula!r} no longer gives the columns that it gave when "
                    "it was saved. Restore the functions and variables that it uses."
                )
            if len(arrays["pending"]):
                shape = None, probe.shape[1]
                model._pending = [checks.finite(arrays["pending"], "The saved rows", shape)]
            if "kept" in arrays:
                model._pass = OnePass.from_arrays(model._loss, arrays, len(model._design.names))
        return model

    def __repr__(self) -> str:
        return f"OnlineRegression({self.formula!r}, loss={self._loss.name!r}, nobs={self.nobs})"

    def _draft(self) -> Self:
        model = copy.copy(self)
        model._pending, model._pass = list(self._pending), self._pass and self._pass.copy()
        return model

    def _update(self, frame: pd.DataFrame) -> None:
        if self._design is not None:
            return self._take(self._design.read(frame))
        terms = self._parse(frame)
        fresh, missing = self._new_design(terms).complete(frame)
        frame = tables.joined(self._head, pd.DataFrame(fresh, copy=False))
        if len(frame) >= BLOCK:
            frozen = self._freeze(terms, frame[:BLOCK])
            table, self._design = frozen.read(frame), frozen
            self._take(table)
        self._terms, self._head, self._context = terms, frame[:BLOCK].copy(), {}
        self._dropped += missing

    def _parse(self, frame: pd.DataFrame) -> Terms:
        columns = [c for c in frame if c != self._weights or str(c) in self.formula]
        return self._terms or Terms(self.formula, columns, self._context)

    def _new_design(self, terms: Terms) -> Design:
        return Design(terms, self._loss, self._weights, self._levels)

    def _freeze(self, terms: Terms, head: pd.DataFrame) -> Design:
        frozen = self._new_design(terms)
        frozen.refuse_across_rows(head)
        return frozen

    def _probe(self, frozen: Design) -> Array:
        """A few rows, by which a loaded model can tell that its formula means the same."""
        return frozen.rows(frozen.read(self._head), slice(None, None, 16))

    def _take(self, table: Table) -> None:
        assert self._design is not None
        self._dropped += table.missing
        first = 0
        while first < len(table.y):
            block = self._pass.block if self._pass else BLOCK
            room = block - sum(map(len, self._pending)) % block
            self._pending.append(self._design.rows(table, slice(first, first + room)))
            first += room
            if first <= len(table.y):
                self._flush()
            elif len(self._pending) > 64:
                self._pending = [np.vstack(self._pending)]

    def _flush(self, last: bool = False) -> None:
        rows = self._pending[0] if len(self._pending) == 1 else np.vstack(self._pending)
        if self._pass is None:
            self._pass = OnePass.begin(self._loss, rows, last)
        else:
            self._pass.absorb(rows)
        self._pending = [] if self._pass else [rows]

    def _finish(self, method: tuple[str, methods.Method], shuffled: bool) -> RegressionResult:
        dim = len(self._design.names) if self._design else 0
        if self.nobs < (fewest := max(_FEWEST_ROWS, _FEWEST_PER_TERM * dim)):
            raise SaibError(
                f"There are {self.nobs:,} complete rows ({self._dropped:,} more miss a value), and "
                f"this model needs {fewest:,}. Give more, or use a full-batch fit such as "
                "statsmodels'."
            )
        if self._pending:
            self._flush(last=True)
        assert self._design is not None and self._pass is not None
        summary, cautions = evidence.assess(self._pass, pd.Index(self._design.names), shuffled)
        loss, outcome = self._pass.loss, self._design.terms.outcome.expr
        threshold = loss.width if loss.name == "huber" else None
        detail = {
            "logistic": f", where {outcome} = {self._design.levels.get(outcome, [1])[-1]!r} is 1",
            "huber": f", with threshold {loss.width:.6g}",
            "quantile": f", at quantile {loss.quantile:g}",
        }.get(loss.name, "")
        weighted = f", weighted by {self._weights}" if self._weights else ""
        notes = [f"{self.formula}: {loss.name} loss{detail}{weighted}."]
        if self._dropped:
            notes.append(f"{self._dropped:,} rows with missing values were dropped.")
        if shuffled:
            notes.append("The rows were shuffled, and are treated as independent.")
        return RegressionResult(
            summary,
            *method,
            self._design,
            dropped=self._dropped,
            threshold=threshold,
            notes=notes,
            cautions=cautions,
        )


def fit(
    formula: str,
    data: Any,
    loss: str = "squared",
    seed: int | None = None,
    *,
    quantile: float | None = None,
    threshold: float | None = None,
    weights: str | None = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    method: methods.MethodLike = "auto",
    progress: bool = True,
) -> RegressionResult:
    """Fit a regression in one pass, with intervals that are robust to a wrong model.

    `data` is a table (a DataFrame, an Arrow table or a dict of columns), which is shuffled by
    `seed`; or any iterable of tables, which is read once and must be in random order already.
    The other arguments are those of `OnlineRegression` and its `result`.
    """
    model = OnlineRegression(
        formula, loss, quantile=quantile, threshold=threshold, weights=weights, levels=levels
    )
    resolved, rng = _resolve(method, {}), seeds.stream(seeds.entropy(seed))
    if tables.is_table(data):
        frame = tables.as_frame(data)
        model._design = model._new_design(model._parse(frame))
        model._design.whole = True
        table = model._design.read(frame)
        model._take(table.shuffled(rng))
        return model._finish(resolved, shuffled=True)
    if not isinstance(data, Iterable) or isinstance(data, str | os.PathLike | np.ndarray):
        raise SaibError(
            f"data must be a table or an iterable of tables, not {type(data).__name__}. Read a "
            "file with pandas, or with DuckDB's to_arrow_reader(). For arrays use saib.fit_arrays."
        )
    # Leaving `disable` unset lets TQDM_DISABLE=1 silence the bar.
    quiet = {} if progress else {"disable": True}
    with tqdm(unit="row", unit_scale=True, delay=1, leave=False, **quiet) as bar:
        for chunk in data:
            before = model.nobs
            model.update(chunk)
            bar.update(model.nobs - before)
    return model.result(method)


def fit_arrays(
    X: Any,
    y: Any,
    loss: str = "squared",
    seed: int | None = None,
    *,
    intercept: bool = True,
    weights: Any = None,
    **settings: Any,
) -> RegressionResult:
    """`fit` on arrays: X (n, d), y (n,) and weights (n,). The terms are Intercept, x0, x1, …"""
    frame = tables.from_arrays(X, y, weights)
    terms = [str(int(intercept)), *(name for name in frame if name.startswith("x"))]
    column = None if weights is None else "weights"
    return fit("y ~ " + " + ".join(terms), frame, loss, seed, weights=column, **settings)


def _resolve(method: methods.MethodLike, options: dict[str, Any]) -> tuple[str, methods.Method]:
    if method == "auto" and options:
        raise SaibError(f'method="auto" takes no options, and was given {list(options)}.')
    return ("auto", guarded) if method == "auto" else methods.resolve(method, **options)
