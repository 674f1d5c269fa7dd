import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mimotrain.batchsize import BatchSchedule, BatchSettings, BatchSizeError


def schedule(micro, size, ranks):
    settings = BatchSettings(micro_batch_size=micro, global_batch_size=size)
    return BatchSchedule(settings, seq_length=16, data_parallel_size=ranks)


@given(size=st.integers(1, 4096), samples=st.integers(0, 10**18))
def test_steps_to_is_the_fewest_steps_that_reach_the_samples(size, samples):
    plan = schedule(1, size, 1)
    assert samples <= plan.samples_after(plan.steps_to(samples)) < samples + size


@pytest.mark.parametrize(
    ("micro", "size", "ranks", "message"),
    [
        (2, 32, 3, r"(?s)32 is not a multiple of 6 .* 2 x 3 data-parallel ranks.*divides 32.*30 or 36"),
        (32, 32, 2, r"batch.micro_batch_size=16, or change batch.global_batch_size to 64\."),
    ],
)
def test_a_batch_that_cannot_be_shared_is_refused_with_a_way_out(micro, size, ranks, message):
    plan = schedule(micro, size, ranks)
    for call in (plan.check, plan.micro_batches):
        with pytest.raises(BatchSizeError, match=message):
            call(0)


def test_no_ranks_is_refused():
    with pytest.raises(BatchSizeError, match="data_parallel_size"):
        schedule(1, 1, 0)


def test_readme_example():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
