from hypothesis import given
from hypothesis import strategies as st

from mimotrain.data_collate.batching.arrange import arrange


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=60), st.integers(1, 5), st.integers(1, 4))
def test_every_sample_has_one_place_and_no_micro_batch_overflows(costs, replicas, size):
    ids = [number // 2 for number in range(len(costs))]  # An id repeats where a step spans epochs.
    shares = arrange(ids, replicas, size, costs)
    assert sorted(i for share in shares for row in share for i in row) == ids
    assert {len(share) for share in shares} == {-(-len(ids) // (replicas * size))}
    assert max(len(row) for share in shares for row in share) <= size


def test_replicas_and_micro_batches_get_even_loads():
    costs = [8, 1, 7, 2, 6, 3, 5, 4]  # Dealt in turn, the replicas would get 26 and 10.
    assert [[sum(row) for row in share] for share in arrange(costs, 2, 2, costs)] == [[9, 9], [9, 9]]
