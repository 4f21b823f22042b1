"""Finding the least few of some integer keys, with no branch that depends on them."""

import numpy as np

from fastproto._jit import Array
from fastproto._jit.compiling import as_int64, inline, serial
from fastproto._jit.ir import I32, Emitter, Pointer, Value, Variable, emitted

KEY_BLOCK = 16  # Sorted keys are held in whole blocks of this many.


@inline
def pivot_place(low: int, high: int) -> int:
    """A place in the first third of range(low, high), unrelated to any order in the data."""
    fraction = (low * 40503 + high) * 2654435761 >> 7 & 0xFFFFF  # A hash, in units of 2^-20.
    return low + (fraction * ((high - low) // 3) >> 20)


@serial
def select(keys: Array, count: int) -> None:
    """Quickselect: move the `count` least of some distinct keys to the front."""
    low, high = 0, len(keys)
    while low < count < high:
        at = pivot_place(low, high)
        third = (high - low) // 3
        a = keys[at]
        b = keys[at + third]
        c = keys[high - 1]
        # Some key lies on each side of this pivot, so the range always shrinks.
        pivot = max(min(a, b), min(max(a, b), c)) if third else max(a, c)
        front = np.uint64(low)  # Unsigned indices spare Numba's test for negative ones.
        for scan in range(np.uint64(low), np.uint64(high)):
            key = keys[scan]
            keys[scan] = keys[front]
            keys[front] = key
            front += np.uint64(key < pivot)
        split = as_int64(front)
        low, high = (split, high) if split <= count else (low, split)


@emitted()
def insert_key(e: Emitter, keys: Pointer, key: Value) -> None:
    """Insert into blocks of ascending int32 keys, and drop the greatest."""
    previous_block = Variable(e.constant(-(2**31), I32, KEY_BLOCK))
    for start in e.loop(0, keys.shape[0], KEY_BLOCK):
        block = keys.load(start, KEY_BLOCK)
        shifted = previous_block.value.joined(block).pick(range(KEY_BLOCK - 1, 2 * KEY_BLOCK - 1))
        keys.store(start, block.min(key.to(I32)).max(shifted))
        previous_block.value = block


@emitted()
def fill_keys(e: Emitter, keys: Pointer, key: Value) -> None:
    for start in e.loop(0, keys.shape[0], KEY_BLOCK):
        keys.store(start, key.to(I32).splat(KEY_BLOCK))
