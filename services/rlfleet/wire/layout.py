"""Checking that weights are a safetensors file, without loading any tensor."""

import json
import struct

Layout = dict[str, tuple[str, tuple[int, ...]]]

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 2**24


def layout_of(data: bytes) -> Layout:
    """The dtype and shape of each tensor. Raises ValueError if the file does not hold them."""
    try:
        (length,) = _LENGTH.unpack_from(data)
        if length > _MAX_HEADER_BYTES:
            raise ValueError
        header = json.loads(data[_LENGTH.size : _LENGTH.size + length])
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        covered = 0
        for begin, end in sorted(entry["data_offsets"] for entry in tensors.values()):
            if not covered == begin <= end:
                raise ValueError
            covered = end
        if _LENGTH.size + length + covered != len(data):
            raise ValueError
        return {name: (entry["dtype"], tuple(entry["shape"])) for name, entry in tensors.items()}
    except (struct.error, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("the weights are not a whole safetensors file") from None
