"""Turn tables into rows (x, y, weight), with the same columns every time.

formulaic evaluates each factor and decides the columns. They are filled here, from one number or
level code for each factor and row, so that a table is never expanded whole and an unknown level
cannot pass for the baseline.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from saib.base.checks import Array, Indices
from saib.base.errors import SaibError
from saib.regression.factors import (
    MAX_TERMS,
    as_numbers,
    as_series,
    codings_of,
    is_binary,
    is_categorical,
    is_of,
    keys_of,
    levels_of,
    parts_of,
    two_labels,
)
from saib.regression.formula import Terms
from saib.regression.losses import Loss
from saib.regression.tables import plain, tame, tidy


class Table(NamedTuple):
    """A frame's complete rows, evaluated."""

    values: dict[str, Any]  # for each factor its level codes (n,) or its numbers (columns, n)
    y: Array
    weights: Array | None
    places: Indices | None  # of these rows in the frame, unless they are all of it
    missing: int

    def shuffled(self, rng: np.random.Generator) -> "Table":
        """A copy in random order. Column by column is kinder to the cache than row by row."""
        order = rng.permutation(len(self.y))
        # One large allocation gets large pages, where many small ones fault page by page.
        space = np.empty((sum(len(v) for v in self.values.values() if v.ndim == 2), len(order)))
        values = {}
        for name, value in self.values.items():
            out, space = (None, space) if value.ndim == 1 else np.split(space, [len(value)])
            values[name] = value.take(order, -1, out, mode="clip")
        weights = None if self.weights is None else self.weights[order]
        return Table(values, self.y[order], weights, None, self.missing)


def alike(a: Array, b: Array) -> bool:
    """Whether two sets of rows agree up to rounding, on each column's own scale."""
    scale = np.abs(np.nan_to_num(a)).max(axis=0, initial=0)
    return bool(np.allclose(a, b, 0, 1e-9 * scale, equal_nan=True))


class Design:
    """A formula's columns. The first frame that it reads fixes its levels and its transforms."""

    def __init__(
        self, terms: Terms, loss: Loss, weights: str | None, levels: Mapping[str, list[Any]]
    ) -> None:
        self.terms, self.loss, self.weights, self.declared = terms, loss, weights, levels
        self.whole = False  # whether that frame is all that there is
        self.names: list[str] = []
        self.levels: dict[str, list[Any]] = {}
        self._state: dict[str, Any] = {}
        self._products: list[tuple[float, list[tuple[str, Array | None]]]] = []

    def complete(self, frame: pd.DataFrame) -> tuple[dict[str, pd.Series], int]:
        """The columns that the model reads, without the rows that it skips; how many miss one."""
        columns, _, missing = self._select(frame, self.terms.columns, self.weights)
        outcome = columns.get(self.terms.outcome.expr)
        for name, column in columns.items():
            if column.dtype == float and len(column):
                as_numbers(column, name)
        if outcome is not None and outcome.dtype == float:
            self.loss.check(outcome.to_numpy(), self.terms.outcome.expr)
        return columns, missing

    def refuse_across_rows(self, head: pd.DataFrame) -> None:
        """Read the first rows of a stream, and check that chunks cannot change their values."""
        self.read(head)
        whole, part = tidy(head, self.terms.columns), tidy(head[-7:], self.terms.columns)
        for factor in self.terms.names:
            values = [self._convert(factor, self._evaluate(factor, c)) for c in (whole, part)]
            if not alike(values[0][..., -7:].T, values[1].T):
                raise SaibError(
                    f"{factor.expr!r} depends on other rows, so it would change with the chunks. "
                    "Compute it beforehand, or use center() or scale(), which are frozen."
                )

    @staticmethod
    def _select(
        frame: pd.DataFrame, names: list[str], weights: str | None
    ) -> tuple[dict[str, pd.Series], Indices | None, int]:
        columns = tidy(frame, names + [weights] if weights else names)
        skip = np.zeros(len(frame), dtype=bool)
        for column in columns.values():
            if column.dtype != float or not tame(column.to_numpy()):
                skip |= pd.isna(column.array)
        missing = int(skip.sum())
        if weights:
            if columns[weights].dtype not in (float, bool) or (columns[weights] < 0).any():
                raise SaibError(f"The weights in {weights!r} must be numbers of 0 or more.")
            skip |= columns[weights].to_numpy() == 0
        if not skip.any():
            return columns, None, missing
        places = np.flatnonzero(~skip)
        kept = pd.DataFrame(
            {name: column.array[places] for name, column in columns.items()}, copy=False
        )
        return tidy(kept, list(columns)), places, missing

    def read(self, frame: pd.DataFrame, outcome: bool = True) -> Table:
        """Evaluate and check a frame. Rows that miss a value, or weigh nothing, are left out."""
        terms, first = self.terms, not self.names
        factors = [terms.outcome] * outcome + terms.factors
        used = {name for factor in factors for name in terms.names[factor]}
        weighted = self.weights if outcome else None
        columns, places, missing = self._select(
            frame, [c for c in terms.columns if c in used], weighted
        )
        n = len(frame if places is None else places)
        if not n:
            return Table({}, np.empty(0), None, places, missing)
        if self.whole and first:  # no later row can bring an unused category
            for name, column in columns.items():
                if column.dtype == "category":
                    columns[name] = column.cat.remove_unused_categories()

        raw = {factor: self._evaluate(factor, columns) for factor in factors}
        if first:
            self._freeze(raw)
        values = {factor.expr: self._convert(factor, raw[factor]) for factor in factors}
        weights = as_numbers(columns[weighted], weighted)[0] if weighted else None
        undefined = np.zeros(n, dtype=bool)  # such as a log of −1
        for factor in factors:
            if factor.eval_method is Factor.EvalMethod.PYTHON:
                value = values[factor.expr]
                undefined |= value < 0 if value.ndim == 1 else np.isnan(value).any(axis=0)
        if undefined.any():
            values = {name: value[..., ~undefined] for name, value in values.items()}
            weights = None if weights is None else weights[~undefined]
            places = (np.arange(n) if places is None else places)[~undefined]
            missing += int(undefined.sum())
        y = np.zeros(n - undefined.sum())
        if outcome:
            y = values.pop(terms.outcome.expr).reshape(-1).astype(np.float64, copy=False)
            self.loss.check(y, terms.outcome.expr)
        return Table(values, y, weights, places, missing)

    def rows(self, table: Table, chosen: slice) -> Array:
        """Some of a table's rows, as (x, y, weight)."""
        y = table.y[chosen]
        result, at = np.empty((len(self.names) + 2, len(y))), 0
        for scale, factors in self._products:
            product: Any = None
            for name, coding in factors:  # the first factor's columns vary fastest
                part = table.values[name][..., chosen]
                part = part if coding is None else coding.take(part, axis=1)
                product = part if product is None else np.vstack(part[:, None] * product)
            width = 1 if product is None else len(product)
            np.multiply(1.0 if product is None else product, scale, out=result[at : at + width])
            at += width
        result[-2], result[-1] = y, 1.0 if table.weights is None else table.weights[chosen]
        return result.T

    def _evaluate(self, factor: Factor, columns: Mapping[str, pd.Series]) -> Any:
        if factor.eval_method is not Factor.EvalMethod.PYTHON:
            return columns[factor.expr]
        scope = LayeredMapping(
            LayeredMapping(columns, name="data"), self.terms.borrowed, TRANSFORMS
        )
        try:
            with np.errstate(all="ignore"):
                value = stateful_eval(factor.expr, scope, None, self._state, ModelSpec([]))
        except Exception as error:  # the user's own code
            raise SaibError(
                f"Cannot evaluate {factor.expr!r} in the formula. {type(error).__name__}: {error}"
            ) from error
        lengths = {np.shape(v)[:1] for v in parts_of(value)}
        if lengths != {(len(next(iter(columns.values()))),)}:
            raise SaibError(f"{factor.expr!r} in the formula must give one value for each row.")
        return value

    def _freeze(self, raw: dict[Factor, Any]) -> None:
        terms, left = self.terms, self.terms.outcome
        for name in self.declared:
            if not any(is_of(factor.expr, name) for factor in raw):
                raise SaibError(f"levels names {name!r}, which is no factor of the formula.")
        for factor, value in raw.items():
            categorical = is_categorical(value)
            declared = next((v for k, v in self.declared.items() if is_of(factor.expr, k)), None)
            if factor is left and self.loss.name == "logistic":
                self.levels[left.expr] = two_labels(left.expr, as_series(value), declared)
            elif factor is left and (categorical or len(as_numbers(value, left.expr)) != 1):
                given = as_series(parts_of(value)[0])
                numbers = pd.to_numeric(given.astype(object), errors="coerce")
                odd = given.iloc[np.argmin(np.isfinite(numbers))]
                raise SaibError(
                    f"The {self.loss.name} loss needs one number for each row, and {left.expr!r} "
                    f"holds values such as {odd!r}. Convert them "
                    '(look for decimal commas), or for two labels use loss="logistic".'
                )
            elif factor is not left and (categorical or declared):
                self.levels[factor.expr] = declared or levels_of(factor.expr, value)
        for term in terms.right:
            sizes = [max(len(self.levels.get(factor.expr, ())) - 1, 1) for factor in term.factors]
            _limit(np.prod(sizes, dtype=float), f"The term {str(term)!r}")

        # formulaic names the columns and keeps them independent, from a few evaluated rows.
        codings: dict[str, Any] = {}
        shells = {}
        for factor in terms.factors:
            name, value = factor.expr, raw[factor]
            if name in self.levels:
                meta = getattr(value, "__formulaic_metadata__", None)
                meta = meta if meta and meta.encoder else C(None).__formulaic_metadata__
                self.levels[name], codings[name] = codings_of(name, meta.encoder, self.levels[name])
                shells[name] = meta
        spec = self._spec(raw, shells)
        _limit(len(spec.column_names), "The formula")
        self._products = [
            (
                float(scoped.scale),
                [
                    (f.factor.expr, codings[f.factor.expr][f.reduced])
                    if f.factor.expr in codings
                    else (f.factor.expr, None)
                    for f in scoped.factors
                ],
            )
            for term in spec.structure
            for scoped in term.scoped_terms
        ]
        self.names = list(spec.column_names)

    def _spec(self, raw: dict[Factor, Any], shells: Mapping[str, Any]) -> ModelSpec:
        sample, states = {}, {}
        for factor in self.terms.factors:
            name, value = factor.expr, raw[factor]
            if name in shells:
                sample[name] = FactorValues(pd.Series(self.levels[name][:1]), shells[name])
                states[name] = Factor.Kind.CATEGORICAL, {"categories": self.levels[name]}
            elif len(parts := parts_of(value)) == 1 and not isinstance(value, dict):
                sample[name] = np.zeros(1)
            else:
                meta = getattr(value, "__formulaic_metadata__", None)
                keys = keys_of(value) or getattr(meta, "column_names", None) or range(len(parts))
                shell = {key: np.zeros(1) for key in keys}
                sample[name] = FactorValues(shell, meta) if meta else shell
        lookups = SimpleFormula(
            [
                Term(
                    Factor(f.expr, eval_method="lookup") if f.expr in sample else f
                    for f in term.factors
                )
                for term in self.terms.right
            ]
        )
        spec = ModelSpec(lookups, encoder_state=states, output="numpy", na_action="ignore")
        return spec.get_model_matrix(pd.DataFrame(index=[0]), context=sample).model_spec

    def _convert(self, factor: Factor, value: Any) -> Any:
        name = factor.expr
        if name not in self.levels:
            return as_numbers(value, name)
        if self.levels[name] == [0, 1] and is_binary(as_series(value)):
            return as_series(value).to_numpy(np.int16)
        codes, found = pd.factorize(as_series(value))
        known = {level: code for code, level in enumerate(self.levels[name])}
        for level in plain(found):
            if level not in known:
                if factor is self.terms.outcome:
                    raise SaibError(
                        f"The logistic loss needs two labels, and {name!r} holds {level!r} as "
                        f"well as {self.levels[name]}. Recode it."
                    )
                raise SaibError(
                    f"{name!r} has the level {level!r}, which is not among those declared or seen "
                    f"in the first rows, {self.levels[name][:20]}. Declare them all when the model "
                    f"is made: levels={{{name!r}: [...]}}."
                )
        return np.array([*(known[level] for level in plain(found)), -1], np.int16)[codes]


def _limit(count: float, what: str) -> None:
    if count > MAX_TERMS:
        raise SaibError(
            f"{what} would make {count:,.0f} columns, and the limit is {MAX_TERMS}. "
            "Merge rare levels, or drop terms."
        )
