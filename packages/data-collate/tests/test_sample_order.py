from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mimotrain.data_collate import sample_ids
from mimotrain.data_collate.sample_order import blended_ids, shares_of


@settings(deadline=None, max_examples=40)
@given(seed=st.integers(), size=st.integers(1, 300), epoch=st.integers(0, 10**9))
def test_an_epoch_holds_every_id_once(seed, size, epoch):
    assert sorted(sample_ids(seed, size, epoch * size, size)) == list(range(size))


def test_the_order_does_not_depend_on_how_it_is_cut_into_steps():
    steps = [sample_ids(3, 10, consumed, count) for consumed, count in [(0, 4), (4, 0), (4, 9), (13, 22)]]
    assert [i for step in steps for i in step] == sample_ids(3, 10, 0, 35)


def test_the_order_is_pinned_because_checkpoints_rely_on_it():
    assert sample_ids(0, 10, 0, 20) == [2, 5, 9, 6, 3, 4, 8, 0, 1, 7, 5, 3, 8, 6, 1, 0, 7, 9, 4, 2]


def test_a_seed_is_not_another_seed_an_epoch_later():
    assert len({tuple(sample_ids(seed, 50, epoch * 50, 50)) for seed in range(3) for epoch in range(3)}) == 9


def test_every_order_of_a_small_set_is_about_as_likely():
    ids = sample_ids(0, 4, 0, 4 * 4800)
    counts = Counter(zip(ids[::4], ids[1::4], ids[2::4], strict=True))
    assert len(counts) == 24
    assert all(140 < count < 260 for count in counts.values())


def test_a_trillion_samples_need_no_memory():
    ids = sample_ids(0, 10**12, 5 * 10**11, 1000)
    assert len(set(ids)) == 1000
    assert min(ids) < 10**11 < 9 * 10**11 < max(ids) < 10**12


def test_an_empty_set_has_no_order():
    with pytest.raises(ValueError, match="size must be positive"):
        sample_ids(0, 0, 0, 1)


def blend_place_by_place(seed, sources, shares, consumed, count):
    """Each source in turn takes a place if that brings it up to its share of those that were left to it."""
    for place in range(consumed, consumed + count):
        left = 1
        for number, (source, share) in enumerate(zip(sources, shares, strict=True)):
            taken = place * share // left
            if (place + 1) * share // left > taken:
                yield source[sample_ids(seed + (number << 32), len(source), taken, 1)[0]]
                break
            place, left = place - taken, left - share


@settings(deadline=None, max_examples=25)
@given(
    seed=st.integers(0, 2**32 - 1),
    sizes=st.lists(st.tuples(st.integers(1, 70), st.floats(1e-3, 50)), min_size=2, max_size=9),
    consumed=st.integers(0, 10**12),
)
def test_a_blend_follows_its_definition(seed, sizes, consumed):
    sources = [range(100 * number, 100 * number + size) for number, (size, _) in enumerate(sizes)]
    arguments = seed, sources, shares_of([weight for _, weight in sizes]), consumed, 20
    assert blended_ids(*arguments) == list(blend_place_by_place(*arguments))
