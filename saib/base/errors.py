"""Refusals and warnings."""

import inspect
import warnings


class SaibError(ValueError):
    """A refusal. The message names the cause and says what to do."""


class DivergenceError(SaibError):
    """The iterates left every reasonable bound, so there is nothing to average."""


class SaibWarning(UserWarning):
    """An answer was given, but there is a reason not to trust it."""


def warn(message: str) -> None:
    """Issue a `SaibWarning` that points at the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("saib."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SaibWarning, stacklevel=level)
