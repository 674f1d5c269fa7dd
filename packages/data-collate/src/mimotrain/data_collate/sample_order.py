"""Computes the seeded sample order position by position, so that no permutation is ever stored."""

import math
import operator
from array import array
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

type Words = NDArray[np.uint64]

_ROUNDS = 8


def sample_ids(seed: int, size: int, consumed: int, count: int) -> list[int]:
    """Returns the `count` ids that follow the first `consumed`. Each epoch holds every id below `size` once."""
    if size < 1 or consumed < 0 or count < 0:
        raise ValueError(f"size must be positive, and consumed and count not negative: got {size}, {consumed}, {count}")
    places = np.arange(consumed, consumed + count, dtype=np.uint64)
    seeds, sizes = (np.full(count, value, dtype=np.uint64) for value in (seed % 2**64, size))
    return _shuffled(seeds, sizes, places).tolist()


def _shuffled(seeds: Words, sizes: Words, places: Words) -> Words:
    """Returns the id at each of `places`, in the order that its seed gives a set of its size."""
    epochs, ids = np.divmod(places, sizes)
    keys = mix(mix(seeds) + epochs)
    bits = np.searchsorted(np.uint64(1) << np.arange(64, dtype=np.uint64), sizes - np.uint64(1), side="right")
    half_bits = ((bits + 1) // 2).astype(np.uint64)
    # The network permutes a range of up to four times the size. Applying it again to the ids that land outside,
    # until they are back inside, leaves a permutation of that size (cycle walking).
    pending = np.arange(len(ids))
    while len(pending):
        ids[pending] = _feistel(ids[pending], keys[pending], half_bits[pending])
        pending = pending[ids[pending] >= sizes[pending]]
    return ids


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """Returns weights as exact fractions of their sum, so that 0.7 and 0.3 give the order that 7 and 3 do."""
    exact = [Fraction(str(weight)) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


def blended_ids(
    seed: int, sources: Sequence[range], shares: Sequence[Fraction], consumed: int, count: int
) -> list[int]:
    """Returns ids as `sample_ids` does, from sources that alternate evenly. Each goes through epochs of its own."""
    scale = math.lcm(*(share.denominator for share in shares))
    free, left = array("i", range(count)), scale
    taken, firsts, counts = [], [], []
    for share in shares:
        # Of the first n places that earlier sources leave free, this one takes n * weight / left, rounded down.
        weight = share.numerator * (scale // share.denominator)
        first, end = consumed * weight // left, (consumed + len(free)) * weight // left
        # Each place that is taken moves those after it up by one.
        taken += [free.pop(((n + 1) * left - 1) // weight - consumed - (n - first)) for n in range(first, end)]
        firsts.append(first)
        counts.append(end - first)
        left, consumed = left - weight, consumed - first

    def by_place(values: Iterable[int]) -> Words:
        return np.array([value % 2**64 for value in values], dtype=np.uint64).repeat(counts)

    places = np.arange(count, dtype=np.uint64)
    places += by_place(map(operator.sub, firsts, accumulate(counts, initial=0)))
    seeds = by_place(seed + (number << 32) for number in range(len(sources)))
    ids = np.empty(count, dtype=np.uint64)
    ids[taken] = _shuffled(seeds, by_place(map(len, sources)), places) + by_place(source.start for source in sources)
    return ids.tolist()


def _feistel(values: Words, keys: Words, shift: Words) -> Words:
    """Permutes the numbers of `2 * shift` bits with a Feistel network, keyed for each value."""
    mask: Words = np.left_shift(np.uint64(1), shift) - np.uint64(1)
    left, right = values >> shift, values & mask
    for _ in range(_ROUNDS):
        keys = mix(keys)
        # Added, not xored: xor reaches only the even permutations, which shows in small sets.
        left, right = right, np.bitwise_and(left + mix(right ^ keys), mask)
    return left << shift | right


def mix(words: Words) -> Words:
    """SplitMix64. Written out because a library's generator may change its stream, and with it a resumed run."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
