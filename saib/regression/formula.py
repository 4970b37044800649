"""Read a formula without running it: its terms, the names that it uses, and whether it is safe."""

import ast
import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

from saib.base.errors import SaibError

_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
_USUAL = {
    *("C", "I", "Q", "center", "scale", "standardize", "poly", "bs", "cc", "cr", "cs", "abs"),
    *("log", "log2", "log10", "exp", "exp2", "np.where", "np.clip", "np.round", "np.pi", "np.e"),
    *(f"np.{name}" for name, value in vars(np).items() if isinstance(value, np.ufunc)),
    *(f"contr.{name.lower()}" for name in _CONTRASTS),
    *_CONTRASTS,
}
_SYNTAX = (
    *(ast.Constant, ast.List, ast.Tuple, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Compare),
    *(ast.Load, ast.operator, ast.unaryop, ast.cmpop),
)


def callers_names() -> Mapping[str, Any]:
    """The variables of the first caller outside this package."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("saib."):
        frame = frame.f_back
    return {} if frame is None else ChainMap(dict(frame.f_locals), frame.f_globals)


class Terms:
    """A parsed formula.

    Attributes
    ----------
    outcome, factors
        The factor on the left, and the distinct ones on the right.
    columns
        Those of the table's columns that it reads.
    borrowed
        What it takes from the caller's variables.
    """

    def __init__(
        self, text: str, columns: Iterable[Any] | None, context: Mapping[str, Any]
    ) -> None:
        """Without `columns`, every name counts as one."""
        available = [column for column in columns or ["?"] if isinstance(column, str)]
        try:
            parsed = Formula(text, _context={"__formulaic_variables_available__": available})
            left = getattr(parsed, "lhs", None)
            self.right: Any = getattr(parsed, "rhs", None)
            if not isinstance(self.right, SimpleFormula) or not isinstance(left, SimpleFormula):
                raise SyntaxError("it must have the form 'outcome ~ terms'")
            if len(left) != 1 or len(left[0].factors) != 1 or not len(self.right):
                raise SyntaxError("it needs one outcome on the left, and a term on the right")
            self.outcome = left[0].factors[0]
            every = dict.fromkeys(factor for term in self.right for factor in term.factors)
            self.factors = [f for f in every if f.eval_method is not Factor.EvalMethod.LITERAL]
            if self.outcome in every:
                raise SyntaxError("the outcome stands on both sides")
            self.names = {factor: _names(factor) for factor in [self.outcome, *self.factors]}
        except (FormulaicError, SyntaxError) as error:
            raise SaibError(
                f"Cannot read the formula {text!r}: {str(error).splitlines()[0].rstrip('.')}. "
                "Put a column name with spaces or symbols between backticks."
            ) from None
        used = dict.fromkeys(name for names in self.names.values() for name in names)
        if columns is None:
            available = list(used)
        self.columns = [name for name in used if name in available]
        self.borrowed = {
            name: context[name]
            for name in used
            if name not in available and name in context
            if context[name] is not TRANSFORMS.get(name)
        }
        for factor, names in self.names.items():
            if not set(names) & set(available):
                raise SaibError(
                    f"The formula's {factor.expr!r} names no column of the table, which has "
                    f"{available[:20]}{' and more' * (len(available) > 20)}. Check the spelling, "
                    "and put a name with spaces or symbols between backticks."
                )

    def unusual(self) -> list[str]:
        """The factors that hold more than columns, arithmetic and the usual transforms."""
        return [
            factor.expr
            for factor in self.names
            if factor.eval_method is Factor.EvalMethod.PYTHON
            and not _usual(*_tree(factor), set(self.columns))
        ]


def _tree(factor: Factor) -> tuple[ast.AST, dict[str, str]]:
    """The syntax of a factor, and the columns that stand between backticks in it."""
    aliases: dict[str, str] = {}
    return ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval").body, aliases


def _names(factor: Factor) -> list[str]:
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return [factor.expr]
    tree, aliases = _tree(factor)
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Name(name):
                names.append(aliases.get(name, name))
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                names.append(name)
    return names


def _usual(node: ast.AST, aliases: dict[str, str], columns: set[str]) -> bool:
    match node:
        case ast.Name(name) if aliases.get(name, name) in columns:
            return True
        case ast.Name() | ast.Attribute():
            return ast.unparse(node) in _USUAL
        case ast.Call(function, arguments, keywords):
            return (
                ast.unparse(function) in _USUAL
                and all(word.arg and not word.arg.startswith("_") for word in keywords)
                and all(_usual(part, aliases, columns) for part in [*arguments, *keywords])
            )
    parts = ast.iter_child_nodes(node)
    return isinstance(node, _SYNTAX) and all(_usual(part, aliases, columns) for part in parts)
