"""Stores a fitted model as safetensors, from which loading can run no code."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

import robustopt as ro
from robustopt_io.content import File

_HEADER_BYTES = 90_000_000
"""safetensors allows a header of 100 MB. Larger metadata, such as many ids, becomes an array."""
_METADATA = "__json__"


def save_arrays(
    path: File, kind: str, version: int, arrays: Mapping[str, np.ndarray], metadata: Any
) -> None:
    """Write arrays and JSON metadata under a format version. An old file is replaced at once."""
    header = {"kind": kind, "format": str(version), "metadata": json.dumps(metadata)}
    if len(json.dumps(header)) > _HEADER_BYTES:
        arrays = {**arrays, _METADATA: np.frombuffer(header.pop("metadata").encode(), np.uint8)}
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    header["checksum"] = _checksum(arrays, header)
    with ro.atomic_write(path) as draft:
        draft.write_bytes(save(arrays, header))


def load_arrays(path: File, kind: str, version: int) -> tuple[dict[str, np.ndarray], Any]:
    """Return the arrays and the metadata of a file of this kind, up to this format version."""
    try:
        with safe_open(path, "numpy") as file:
            header, names = file.metadata() or {}, file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a saved {kind}: {error}.") from None
    if header.get("kind") != kind:
        raise ValueError(f"{path} holds {header.get('kind', 'foreign tensors')}, not a {kind}.")
    if int(header["format"]) > version:
        raise ValueError(f"{path} has format {header['format']}, which needs a newer robustopt.")
    if "checksum" in header and header["checksum"] != _checksum(arrays, header):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    text = arrays.pop(_METADATA).tobytes() if _METADATA in arrays else header["metadata"]
    return arrays, json.loads(text)


def _checksum(arrays: Mapping[str, np.ndarray], header: Mapping[str, str]) -> str:
    total = zlib.crc32(header.get("metadata", "").encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].ravel().view(np.uint8).data, total)
    return f"{total:08x}"
