"""Open whatever `save` wrote."""

from typing import Any

from saib.base import storage
from saib.base.errors import SaibError
from saib.inference.tracker import Tracker


def load(file: storage.File) -> Any:
    """The object that was saved in `file`, ready to continue. No code is run from the file."""
    header, arrays = storage.read(file)
    try:
        if header["kind"] == "tracker":
            return Tracker.from_arrays(arrays, header["names"])
        raise SaibError(f"{file} holds a {header['kind']!r}, which this saib cannot open.")
    except (KeyError, TypeError) as error:
        raise SaibError(f"{file} is damaged: {error!r}. Load a file that save() wrote.") from error
