"""The saved file: a NumPy .npz archive of plain arrays and one JSON header. It holds no pickle."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from saib.base.errors import SaibError

FORMAT_VERSION = 1
File = str | os.PathLike[str]


def write(file: File, kind: str, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write beside `file` and then rename, so that a killed process leaves the old file whole."""
    target = Path(file).resolve()
    if not target.parent.is_dir() or target.is_dir():
        raise SaibError(f"Cannot save to {file}: give a file name in a folder that exists.")
    text = json.dumps({"saib": FORMAT_VERSION, "kind": kind, **header})
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as stream:
            np.savez(stream, header=np.array(text), **arrays)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read(file: File) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the arrays of a file that `write` made."""
    with open(file, "rb") as stream:
        try:
            with np.load(stream, allow_pickle=False) as archive:
                arrays = {name: archive[name] for name in archive.files}
            header = json.loads(arrays.pop("header").item())
            version = int(header["saib"])
        except Exception as error:  # zipfile, zlib, NumPy and json each have errors of their own
            raise SaibError(
                f"{file} is not a whole saib file: it is truncated, damaged or from another "
                "program. Load a file that save() wrote."
            ) from error
    if version > FORMAT_VERSION:
        raise SaibError(
            f"{file} has format version {version}, and this saib reads up to {FORMAT_VERSION}. "
            "Upgrade saib."
        )
    return header, arrays
