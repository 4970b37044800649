"""Turn tables into rows (x, y, weight), with the same columns every time.

formulaic evaluates each factor and decides the columns. They are filled here, from one number or
level code for each factor and row, so that a table is never expanded whole and an unknown level
cannot pass for the baseline.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS, C
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from saib.base import checks
from saib.base.checks import Array, Indices
from saib.base.errors import SaibError
from saib.regression.formula import Terms
from saib.regression.losses import Loss

MAX_TERMS = 500
LARGEST = 1e30
_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_NUMBER = re.compile(r"\s*[-+]?[$€£]?\s*[\d.,' ]*\d([eE][-+]?\d+)?\s*%?\s*")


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
        values = {name: value.take(order, -1, mode="clip") for name, value in self.values.items()}
        weights = None if self.weights is None else self.weights[order]
        return Table(values, self.y[order], weights, None, self.missing)


def is_table(data: Any) -> bool:
    """Whether `data` is one table, and not a stream of them."""
    return isinstance(data, pd.DataFrame | Mapping) or hasattr(data, "to_pandas")


def as_frame(data: Any) -> pd.DataFrame:
    """A DataFrame, an Arrow table or batch, or a dict of columns, as a DataFrame."""
    if not is_table(data):
        raise SaibError(
            "Rows must come as a DataFrame, an Arrow table or batch, or a dict of columns, not as "
            f"{type(data).__name__}."
        )
    try:
        return pd.DataFrame(data.to_pandas() if hasattr(type(data), "to_pandas") else data)
    except ValueError as error:
        raise SaibError(f"The columns do not make a table: {error}.") from None


def from_arrays(X: Any, y: Any = None, weights: Any = None) -> pd.DataFrame:
    """Plain arrays as a table with the columns x0, x1, …, y and weights."""
    x = checks.floats(X, "X")
    if x.ndim not in (1, 2):
        raise SaibError(f"X must have shape (rows, columns), not {x.shape}.")
    frame = pd.DataFrame(np.asfortranarray(x), copy=False).add_prefix("x")
    for name, values in {"y": y, "weights": weights}.items():
        if values is not None:
            if np.shape(values) != (len(x),):
                raise SaibError(f"{name} must have shape ({len(x)},), not {np.shape(values)}.")
            frame[name] = pd.Series(values).array
    return frame


def declared(levels: Any) -> dict[str, list[Any]]:
    """The argument `levels`, checked."""
    if not isinstance(levels, Mapping | None):
        raise SaibError('levels must be a dict such as {"origin": ["EWR", "JFK", "LGA"]}.')
    result = {name: _plain(checks.several(values)) for name, values in (levels or {}).items()}
    for name, values in result.items():
        plain = all(isinstance(value, str | int | float) for value in values)
        if not plain or not 2 <= len(set(values)) == len(values):
            raise SaibError(f"levels[{name!r}] must list two or more distinct strings or numbers.")
    return result


def joined(head: pd.DataFrame, more: pd.DataFrame) -> pd.DataFrame:
    """Two tidy frames, end to end."""
    if not len(head) or not len(more):
        return head if len(head) else more
    frame = pd.concat([head, more], ignore_index=True)
    for name in head:
        if (head[name].dtype.kind == "O") != (more[name].dtype.kind == "O"):
            raise SaibError(
                f"{name!r} holds numbers in some chunks and text in others. Convert it."
            )
        if head[name].dtype == "category":
            levels = dict.fromkeys([*head[name].cat.categories, *_found(more[name])])
            frame[name] = pd.Categorical(frame[name], list(levels))
    return pd.DataFrame(tidy(frame, list(frame)))


def packed(head: pd.DataFrame) -> tuple[list[Any], dict[str, Any]]:
    """A tidy frame as JSON and plain arrays."""
    columns, arrays = [], {}
    for k, (name, column) in enumerate(head.items()):
        levels = _found(column) if column.dtype.kind == "O" else None
        if not all(isinstance(level, str | int | float) for level in levels or ()):
            raise SaibError(f"Cannot save the categories of {name!r}: make them text or numbers.")
        columns.append([name, levels, column.dtype == "category"])
        values = column if levels is None else column.astype("category").cat.codes
        arrays[f"column{k}"] = values.to_numpy()
    return columns, arrays


def unpacked(columns: list[Any], arrays: Mapping[str, Any]) -> pd.DataFrame:
    """The inverse of `packed`."""
    frame = {}
    for k, (name, levels, categorical) in enumerate(columns):
        values = arrays[f"column{k}"]
        values = pd.Categorical.from_codes(values, levels) if levels else values
        frame[name] = values if categorical else np.asarray(values)
    return pd.DataFrame(frame)


def alike(a: Array, b: Array) -> bool:
    """Whether two sets of rows agree up to rounding, on each column's own scale."""
    scale = np.abs(np.nan_to_num(a)).max(axis=0, initial=0)
    return bool(np.allclose(a, b, 0, 1e-9 * scale, equal_nan=True))


def tidy(frame: pd.DataFrame, columns: list[str]) -> dict[str, pd.Series]:
    """Columns as float64, bool, text or categories, whatever they came as."""
    if not frame.columns.is_unique:
        twice = set(frame.columns[frame.columns.duplicated()]) & set(columns)
        if twice:
            raise SaibError(f"The table has two columns named {twice.pop()!r}. Rename one.")
    frame, result = frame.reset_index(drop=True), {}
    for name in columns:
        if name not in frame:
            raise SaibError(f"The table has no column {name!r}, which the model needs.")
        column = frame[name]
        if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "OU":
            column = column.astype(object)
        if column.dtype not in (np.float64, np.bool_) and column.dtype != "category":
            kind = pd.api.types.infer_dtype(column)
            if kind == "boolean":
                column = column.astype("boolean" if column.hasnans else bool)
            elif kind in _NUMERIC or column.isna().all():  # small integers would wrap around
                column = pd.Series(column.to_numpy(np.float64, na_value=np.nan), copy=False)
            elif kind != "string":
                raise SaibError(
                    f"The column {name!r} holds {kind} values. Convert it to numbers or to text."
                )
        result[name] = column
    return result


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

    def frame(self, data: Any) -> pd.DataFrame:
        """New rows to predict for: a table, or a plain array if the model was fitted on one."""
        return as_frame(data) if is_table(data) else from_arrays(data)

    def complete(self, frame: pd.DataFrame) -> tuple[dict[str, pd.Series], int]:
        """The columns that the model reads, without the rows that it skips; how many miss one."""
        columns, _, missing = self._select(frame, self.terms.columns, self.weights)
        outcome = columns.get(self.terms.outcome.expr)
        for name, column in columns.items():
            if column.dtype == float and len(column):
                _numbers(column, name)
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
            if column.dtype != float or not _tame(column.to_numpy()):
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
        weights = _numbers(columns[weighted], weighted)[0] if weighted else None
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
        lengths = {np.shape(v)[:1] for v in _parts(value)}
        if lengths != {(len(next(iter(columns.values()))),)}:
            raise SaibError(f"{factor.expr!r} in the formula must give one value for each row.")
        return value

    def _freeze(self, raw: dict[Factor, Any]) -> None:
        terms, left = self.terms, self.terms.outcome
        for name in self.declared:
            if not any(_is_of(factor.expr, name) for factor in raw):
                raise SaibError(f"levels names {name!r}, which is no factor of the formula.")
        for factor, value in raw.items():
            categorical = _is_categorical(value)
            declared = next((v for k, v in self.declared.items() if _is_of(factor.expr, k)), None)
            if factor is left and self.loss.name == "logistic":
                self.levels[left.expr] = _labels(left.expr, _series(value), declared)
            elif factor is left and (categorical or len(_numbers(value, left.expr)) != 1):
                raise SaibError(
                    f"The {self.loss.name} loss needs one number for each row, and {left.expr!r} "
                    f"holds values such as {_series(_parts(value)[0]).iloc[0]!r}. Convert them "
                    '(look for decimal commas), or for two labels use loss="logistic".'
                )
            elif factor is not left and (categorical or declared):
                self.levels[factor.expr] = declared or _levels(factor.expr, value)
        for term in terms.right:
            sizes = [max(len(self.levels.get(factor.expr, ())) - 1, 1) for factor in term.factors]
            _limit(np.prod(sizes, dtype=float), f"The term {str(term)!r}")

        # formulaic names the columns and keeps them independent, from a few evaluated rows.
        codings, shells = {}, {}
        for factor in terms.factors:
            name, value = factor.expr, raw[factor]
            if name in self.levels:
                meta = getattr(value, "__formulaic_metadata__", None)
                meta = meta if meta and meta.encoder else C(None).__formulaic_metadata__
                self.levels[name], codings[name] = _codings(name, meta.encoder, self.levels[name])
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
            elif len(parts := _parts(value)) == 1 and not isinstance(value, dict):
                sample[name] = np.zeros(1)
            else:
                meta = getattr(value, "__formulaic_metadata__", None)
                keys = _keys(value) or getattr(meta, "column_names", None) or range(len(parts))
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
            return _numbers(value, name)
        if self.levels[name] == [0, 1] and _binary(_series(value)):
            return _series(value).to_numpy(np.int16)
        codes, found = pd.factorize(_series(value))
        known = {level: code for code, level in enumerate(self.levels[name])}
        for level in _plain(found):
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
        return np.array([*(known[level] for level in _plain(found)), -1], np.int16)[codes]


def _is_of(factor: str, name: str) -> bool:
    """Whether a factor is the one named, as it stands or inside C()."""
    return factor == name or bool(re.match(rf"C\(`?{re.escape(str(name))}`?[,)]", factor))


def _bare(value: Any) -> Any:
    return getattr(value, "__wrapped__", value)


def _keys(value: Any) -> list[Any]:
    value = _bare(value)
    keyed = isinstance(value, dict | pd.DataFrame)
    return [key for key in value if not str(key).startswith("__")] if keyed else []


def _parts(value: Any) -> list[Any]:
    """A factor's columns: a spline or a polynomial has several."""
    value = _bare(value)
    if keys := _keys(value):
        return [value[key] for key in keys]
    return list(value.T) if np.ndim(value) == 2 else [value]


def _series(value: Any) -> pd.Series:
    return pd.Series(_bare(value), copy=False)


def _is_categorical(value: Any) -> bool:
    if type(value) is pd.Series:
        return value.dtype.kind == "O"
    meta = getattr(value, "__formulaic_metadata__", None)
    if meta is not None and meta.kind is Factor.Kind.CATEGORICAL:
        return True
    return len(parts := _parts(value)) == 1 and _series(parts[0]).dtype.kind in "OSU"


def _tame(values: Array) -> bool:
    """A quick proof that no value is missing or huge."""
    return bool(np.vdot(values, values) <= LARGEST**2)


def _numbers(value: Any, name: str) -> Array:
    if _is_categorical(value):
        raise SaibError(
            f"{name!r} held numbers in the first rows, and now holds text such as "
            f"{_series(value).iloc[0]!r}. Convert it to numbers."
        )
    parts = [value.to_numpy()] if type(value) is pd.Series else _parts(value)
    parts = [np.asarray(part, dtype=np.float64) for part in parts]
    array = parts[0][None] if len(parts) == 1 else np.array(parts)
    if not _tame(array) and (np.abs(array) > LARGEST).any():
        raise SaibError(
            f"{name!r} holds {array[np.abs(array) > LARGEST][0]:g}, and values must be finite and "
            f"below {LARGEST:g} in size. Mend those rows, or set them to NaN to drop them."
        )
    return array


def _plain(levels: Any) -> list[Any]:
    """Levels as Python values, with 5.0 as 5."""
    values = pd.Index(levels).tolist()
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]


def _found(series: pd.Series) -> list[Any]:
    return _plain(series.astype("category").cat.categories)


def _binary(series: pd.Series) -> bool:
    return series.dtype in (float, bool) and bool(((series == 0) | (series == 1)).all())


def _labels(name: str, series: pd.Series, declared: list[Any] | None) -> list[Any]:
    """The two values of a logistic outcome. The second counts as 1."""
    labels = declared or ([] if _binary(series) else _found(series))
    if not declared and set(labels) <= {0, 1}:
        return [False, True] if series.dtype == bool else [0, 1]
    if len(labels) != 2:
        raise SaibError(
            f"The logistic loss needs two labels, and {name!r} has {len(labels):,}: {labels[:5]}. "
            + ("Recode it." if labels[1:] else f"Declare both: levels={{{name!r}: [no, yes]}}.")
        )
    return labels


def _levels(name: str, value: Any) -> list[Any]:
    """A factor's levels, unless it is more likely a number or an identifier."""
    series = _series(value)
    if series[:20_000].nunique() > MAX_TERMS:  # enough to refuse on
        series = series[:20_000]
    levels = _found(series)
    if _bare(value) is value and series.dtype != "category":  # the user has not asked for levels
        numbers = [v for v in levels[:1000] if _NUMBER.fullmatch(str(v))]
        decimals = any(re.search("[.,]", str(number)) for number in numbers)
        if 2 * len(numbers) > len(levels[:1000]) and (decimals or len(numbers) > 12):
            raise SaibError(
                f"{name!r} holds numbers stored as text, such as {numbers[-1]!r}, and would become "
                f"{len(levels):,} dummies. Convert it to numbers (look for decimal commas), or "
                "wrap it in C() if they are labels."
            )
    if len(levels) > min(max(len(series) // 4, 20), MAX_TERMS):
        raise SaibError(
            f"{name!r} has {len(levels):,} levels in {len(series):,} rows, and each would become a "
            "dummy. Leave it out if it is an identifier, or merge its rare levels."
        )
    return levels


def _codings(name: str, encoder: Any, levels: list[Any]) -> tuple[list[Any], list[Array]]:
    """The levels, which `C` may override, and their full and reduced codes (columns, levels)."""

    def encode(values: list[Any], reduced: bool) -> Array:
        coded = encoder(pd.Series(values, dtype=object), reduced, [], state, spec)
        return np.array(_bare(coded), dtype=np.float64).T.copy()

    state, spec = {"categories": levels}, ModelSpec([], output="numpy")
    try:
        encode([], False)
        levels = _plain(state["categories"])
        codings = [encode(levels, False), encode(levels, True)]
    except ValueError as error:
        raise SaibError(f"Cannot code the levels of {name!r}: {error}") from error
    if len(levels) < 2:
        raise SaibError(
            f"{name!r} is constant: its only level is {levels[0]!r}. Leave it out, or if more "
            f"levels come later, declare them: levels={{{name!r}: [...]}}."
        )
    return levels, codings


def _limit(count: float, what: str) -> None:
    if count > MAX_TERMS:
        raise SaibError(
            f"{what} would make {count:,.0f} columns, and the limit is {MAX_TERMS}. "
            "Merge rare levels, or drop terms."
        )
