"""What replay's data really costs. The stores budget by these, and the plan predicts by them."""

from collections.abc import Sequence

# Two bytes objects, their allocator's rounding, and a slot in a dictionary with room to grow.
_PROCESS_ENTRY_BYTES = 180
# The dictionary entry and the object header, and each string's own header.
_REDIS_ENTRY_BYTES, _REDIS_STRING_BYTES = 56, 10
# A Block with its key and its entry in the ordered dictionary, as measured on CPython 3.11.
BLOCK_BYTES = 480

# Typical sizes, for predictions only.
_KEY_BYTES, _REDIS_PREFIX_BYTES = 20, 25
_RECORD_BYTES, _RECORD_ITEM_BYTES, _INDEX_ITEM_BYTES = 48, 8, 34


def in_process(key_bytes: int, value_bytes: int) -> int:
    return key_bytes + value_bytes + _PROCESS_ENTRY_BYTES


def in_redis(key_bytes: int, value_bytes: int) -> int:
    strings = (_size_class(size + _REDIS_STRING_BYTES) for size in (key_bytes, value_bytes))
    return sum(strings) + _REDIS_ENTRY_BYTES


def block_store_bytes(chunks: Sequence[int], items: int, *, blocks: float, on_redis: bool) -> float:
    """For chunks of these sizes and their items, spread over so many blocks."""
    entry = in_redis if on_redis else in_process
    key = _KEY_BYTES + (_REDIS_PREFIX_BYTES if on_redis else 0)
    record = entry(key, _RECORD_BYTES + round(_RECORD_ITEM_BYTES * items / blocks))
    return sum(entry(key, size) for size in chunks) + blocks * record


def block_index_bytes(items: int, *, blocks: float) -> float:
    return items * _INDEX_ITEM_BYTES + blocks * BLOCK_BYTES


def _size_class(size: int) -> int:
    """What jemalloc gives for a request: four sizes for each doubling, up to 25% more."""
    step = max(16, 1 << max(0, (size - 1).bit_length() - 3))
    return -(-size // step) * step
