"""Pairs that are longer than `data.seq_length`, and than the rows that they are packed into."""

import json

import pytest
from harness import assert_bitwise, assert_same, make_job, train

pytestmark = pytest.mark.long


@pytest.fixture
def job(tmp_path):
    """Each conversation has at most 32 tokens, and the pairs from 12 to 60."""
    pairs = [{"prompt": "Q?", "chosen": "a" * size, "rejected": "b" * size} for size in (27, 2, 20, 2, 3, 27, 9, 25)]
    path = make_job(tmp_path)
    for name in ("train.json", "valid.json"):
        (tmp_path / name).write_text(json.dumps(pairs))
    return path


DPO = "objective.type=dpo data.seq_length=32"


def test_filled_rows_train_as_rows_of_a_fixed_count_do(job):
    assert_same(train(job, f"{DPO} batch.micro_batch_size=null batch.micro_batch_tokens=32"), train(job, DPO))


def test_bitwise_units_give_the_same_bits_in_two_layouts(job):
    bitwise = f"{DPO} numerics=bitwise bitwise.max_cp=2"
    assert_bitwise(train(job, f"{bitwise} parallel.language.cp=2", 2), train(job, bitwise))
