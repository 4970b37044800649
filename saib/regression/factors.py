"""Read the value of one factor of a formula as numbers or as levels, or refuse it by name."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.parser.types import Factor

from saib.base import checks
from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.regression.tables import (
    LARGEST,
    found_levels,
    plain,
    tame,
)

MAX_TERMS = 500
_NUMBER = re.compile(r"\s*[-+]?[$€£]?\s*[\d.,' ]*\d([eE][-+]?\d+)?\s*%?\s*")


def declared(levels: Any) -> dict[str, list[Any]]:
    """The argument `levels`, checked."""
    if not isinstance(levels, Mapping | None):
        raise SaibError('levels must be a dict such as {"origin": ["EWR", "JFK", "LGA"]}.')
    result = {name: plain(checks.several(values)) for name, values in (levels or {}).items()}
    for name, values in result.items():
        simple = all(isinstance(value, str | int | float) for value in values)
        if not simple or not 2 <= len(set(values)) == len(values):
            raise SaibError(f"levels[{name!r}] must list two or more distinct strings or numbers.")
    return result


def is_of(factor: str, name: str) -> bool:
    """Whether a factor is the one named, as it stands or inside C()."""
    return factor == name or bool(re.match(rf"C\(`?{re.escape(str(name))}`?[,)]", factor))


def _bare(value: Any) -> Any:
    return getattr(value, "__wrapped__", value)


def keys_of(value: Any) -> list[Any]:
    value = _bare(value)
    keyed = isinstance(value, dict | pd.DataFrame)
    return [key for key in value if not str(key).startswith("__")] if keyed else []


def parts_of(value: Any) -> list[Any]:
    """A factor's columns: a spline or a polynomial has several."""
    value = _bare(value)
    if keys := keys_of(value):
        return [value[key] for key in keys]
    return list(value.T) if np.ndim(value) == 2 else [value]


def as_series(value: Any) -> pd.Series:
    return pd.Series(_bare(value), copy=False)


def is_categorical(value: Any) -> bool:
    if type(value) is pd.Series:
        return value.dtype.kind == "O"
    meta = getattr(value, "__formulaic_metadata__", None)
    if meta is not None and meta.kind is Factor.Kind.CATEGORICAL:
        return True
    return len(parts := parts_of(value)) == 1 and as_series(parts[0]).dtype.kind in "OSU"


def as_numbers(value: Any, name: str) -> Array:
    if is_categorical(value):
        raise SaibError(
            f"{name!r} held numbers in the first rows, and now holds text such as "
            f"{as_series(value).iloc[0]!r}. Convert it to numbers."
        )
    parts = [value.to_numpy()] if type(value) is pd.Series else parts_of(value)
    parts = [np.asarray(part, dtype=np.float64) for part in parts]
    array = parts[0][None] if len(parts) == 1 else np.array(parts)
    if not tame(array) and (np.abs(array) > LARGEST).any():
        raise SaibError(
            f"{name!r} holds {array[np.abs(array) > LARGEST][0]:g}, and values must be finite and "
            f"below {LARGEST:g} in size. Mend those rows, or set them to NaN to drop them."
        )
    return array


def is_binary(series: pd.Series) -> bool:
    return series.dtype in (float, bool) and bool(((series == 0) | (series == 1)).all())


def two_labels(name: str, series: pd.Series, declared: list[Any] | None) -> list[Any]:
    """The two values of a logistic outcome. The second counts as 1."""
    labels = declared or ([] if is_binary(series) else found_levels(series))
    if not declared and set(labels) <= {0, 1}:
        return [False, True] if series.dtype == bool else [0, 1]
    if len(labels) != 2:
        raise SaibError(
            f"The logistic loss needs two labels, and {name!r} has {len(labels):,}: {labels[:5]}. "
            + ("Recode it." if labels[1:] else f"Declare both: levels={{{name!r}: [no, yes]}}.")
        )
    return labels


def levels_of(name: str, value: Any) -> list[Any]:
    """A factor's levels, unless it is more likely a number or an identifier."""
    series = as_series(value)
    if series[:20_000].nunique() > MAX_TERMS:  # enough to refuse on
        series = series[:20_000]
    levels = found_levels(series)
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


def codings_of(name: str, encoder: Any, levels: list[Any]) -> tuple[list[Any], list[Array]]:
    """The levels, which `C` may override, and their full and reduced codes (columns, levels)."""

    def encode(values: list[Any], reduced: bool) -> Array:
        coded = encoder(pd.Series(values, dtype=object), reduced, [], state, spec)
        return np.array(_bare(coded), dtype=np.float64).T.copy()

    state, spec = {"categories": levels}, ModelSpec([], output="numpy")
    try:
        encode([], False)
        levels = plain(state["categories"])
        codings = [encode(levels, False), encode(levels, True)]
    except ValueError as error:
        raise SaibError(f"Cannot code the levels of {name!r}: {error}") from error
    if len(levels) < 2:
        raise SaibError(
            f"{name!r} is constant: its only level is {levels[0]!r}. Leave it out, or if more "
            f"levels come later, declare them: levels={{{name!r}: [...]}}."
        )
    return levels, codings
