"""Computes the seeded sample order position by position, so that no permutation is ever stored."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

type Words = NDArray[np.uint64]

_ROUNDS = 8


def sample_ids(seed: int, size: int, consumed: int, count: int) -> list[int]:
    """Returns the `count` ids that follow the first `consumed`. Each epoch holds every id below `size` once."""
    if size < 1 or consumed < 0 or count < 0:
        raise ValueError(f"size must be positive, and consumed and count not negative: got {size}, {consumed}, {count}")
    epochs, ids = np.divmod(np.arange(consumed, consumed + count, dtype=np.uint64), np.uint64(size))
    keys = _mix(_mix(np.full(count, seed % 2**64, dtype=np.uint64)) + epochs)
    half_bits = ((size - 1).bit_length() + 1) // 2
    # The network permutes a range of up to four times `size`. Applying it again to the ids that land outside,
    # until they are back inside, leaves a permutation of `size` (cycle walking).
    pending = np.arange(count)
    while len(pending):
        ids[pending] = _feistel(ids[pending], keys[pending], half_bits)
        pending = pending[ids[pending] >= size]
    return ids.tolist()


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """Returns weights as exact fractions of their sum, so that 0.7 and 0.3 give the order that 7 and 3 do."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def blended_ids(
    seed: int, sources: Sequence[range], shares: Sequence[Fraction], consumed: int, count: int
) -> list[int]:
    """Returns ids as `sample_ids` does, from sources that alternate evenly. Each goes through epochs of its own."""
    ids = [0] * count
    places, left = list(range(count)), Fraction(1)
    for number, (source, share) in enumerate(zip(sources, shares, strict=True)):
        # Of the first n places that earlier sources leave free, this one takes n * share / left, rounded down.
        top, bottom = (share / left).as_integer_ratio()
        taken = [(consumed + n) * top // bottom for n in range(len(places) + 1)]
        drawn = iter(sample_ids(seed + (number << 32), len(source), taken[0], taken[-1] - taken[0]))
        free = []
        for n, place in enumerate(places):
            if taken[n + 1] > taken[n]:
                ids[place] = source[next(drawn)]
            else:
                free.append(place)
        places, left, consumed = free, left - share, consumed - taken[0]
    return ids


def _feistel(values: Words, keys: Words, half_bits: int) -> Words:
    """Permutes the numbers of `2 * half_bits` bits with a Feistel network, keyed for each value."""
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for _ in range(_ROUNDS):
        keys = _mix(keys)
        # Added, not xored: xor reaches only the even permutations, which shows in small sets.
        left, right = right, (left + _mix(right ^ keys)) & mask
    return left << shift | right


def _mix(words: Words) -> Words:
    """SplitMix64. Written out because a library's generator may change its stream, and with it a resumed run."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
