"""Compressing a chunk, and checking one that came from outside."""

import numpy as np
import zstandard

from rlfleet.core.spaces import Array
from rlfleet.core.table import TableSpec
from rlfleet.wire.limits import MAX_INSERT_BYTES

_LEVEL = 3


class BadChunk(ValueError):
    """Not a chunk of this table."""


def _check_declared_size(data: bytes, expected: int) -> None:
    """zstd holds a frame to the size in its header, so this bounds what decompression allocates."""
    try:
        declared = zstandard.frame_content_size(data)
    except zstandard.ZstdError:
        raise BadChunk("a chunk is not a zstd frame") from None
    if declared != expected:
        raise BadChunk(f"a chunk declares {declared} bytes, but this table's have {expected}")


def _decompress(decompressor: zstandard.ZstdDecompressor, data: bytes, expected: int) -> bytes:
    _check_declared_size(data, expected)
    try:
        return decompressor.decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise BadChunk(f"a chunk is damaged or larger than it declares ({error})") from None


def check_chunks(chunks: list[bytes], expected: int) -> None:
    """Only decompressing shows that a chunk holds what it declares. One is in memory at a time."""
    if len(chunks) * expected > MAX_INSERT_BYTES:
        raise BadChunk(f"an insert may hold {MAX_INSERT_BYTES} bytes before compression")
    decompressor = zstandard.ZstdDecompressor()
    for chunk in chunks:
        _decompress(decompressor, chunk, expected)


class ChunkCodec:
    """A chunk is one zstd frame of `TableSpec.chunk_dtype`. Use one codec for each thread."""

    def __init__(self, table: TableSpec) -> None:
        self.dtype = table.chunk_dtype
        self._compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
        self._decompressor = zstandard.ZstdDecompressor()

    def encode(self, chunks: Array) -> list[bytes]:
        raw = chunks.view(np.uint8).reshape(len(chunks), -1)
        # The copy frees the worst-case allocation that `compress` leaves behind its result.
        return [bytes(memoryview(self._compressor.compress(chunk.data))) for chunk in raw]

    def decode(self, data: bytes) -> np.void:
        raw = _decompress(self._decompressor, data, self.dtype.itemsize)
        chunk: np.void = np.frombuffer(raw, self.dtype)[0]
        return chunk
