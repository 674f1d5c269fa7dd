import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator
from pydantic import ValidationError

from mimotrain.batchsize import BatchSchedule, BatchSettings, BatchSizeError


def schedule(text=None, *, micro=1, dp=1, seq_length=1, past=None, **more):
    batch = BatchSettings(micro_batch_size=micro, step_batch_size_schedule=text, **more)
    return BatchSchedule(batch, seq_length=seq_length, data_parallel_size=dp, **(past or {}))


def test_palm():
    palm = schedule("0:512 25600000:1024 92160000:2048", schedule_unit="samples", seq_length=2048)
    assert [phase.step - 1 for phase in palm.phases] == [0, 50_000, 115_000]
    assert palm.steps_to(378_880_000) == 255_000 and palm.samples_after(255_000) == 378_880_000


def test_gpt_3():
    ramp = schedule(global_batch_size=1536, rampup_batch_size=[16, 16, 5_859_375])
    for consumed, size in [(61_677, 16), (61_678, 32), (1_000_000, 272), (5_859_374, 1520), (5_859_375, 1536)]:
        assert ramp.batch_size(consumed) == size
    assert ramp.phases[-1].step - 1 == 19_802


@pytest.mark.parametrize(
    ("text", "seq_length", "thresholds"),
    [
        ("0:384 200B:768 400B:1152", 4096, [0, 48_828_125, 97_656_250]),
        ("4.1B:3, 0:1,8.2m:2", 1, [0, 8_200_000, 4_100_000_000]),
    ],
)
def test_thresholds_are_exact(text, seq_length, thresholds):
    assert list(schedule(text).settings.thresholds(seq_length)) == thresholds


def test_a_trillion_tokens_take_no_walk():
    assert schedule("0:1 1T:2", seq_length=1).steps_to(10**15) == 10**12 + (10**15 - 10**12) // 2


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, 300), st.integers(1, 9), max_size=5), st.integers(1, 9), st.integers(1, 7))
def test_step_schedules_equal_megatron_s(later, first, seq_length):
    text = " ".join(f"{at * seq_length + at % seq_length}:{6 * size}" for at, size in {0: first, **later}.items())
    theirs = StepBatchsizeNumMicroBatchesCalculator(2, 3, False, 1, text, seq_length)
    ours, consumed = schedule(text, micro=2, dp=3, seq_length=seq_length), 0
    for step in range(60):
        theirs.update(consumed, consistency_check=True)
        assert (ours.samples_after(step), ours.steps_to(consumed), ours.steps_to(consumed + 1)) == (
            consumed,
            step,
            step + 1,
        )
        assert (ours.batch_size(consumed), ours.micro_batches(consumed)) == (
            theirs.current_global_batch_size,
            theirs.get(),
        )
        consumed += theirs.current_global_batch_size


@pytest.mark.parametrize(
    "kind",
    [{"global_batch_size": 100}, {"text": "0:12 1:100"}, {"global_batch_size": 100, "rampup_batch_size": "12 88 1"}],
)
def test_rounding_down(kind):
    rounded = schedule(micro=4, dp=3, decrease_batch_size_if_needed=True, **kind)
    rounded.check()
    assert (rounded.batch_size(12), rounded.micro_batches(12), rounded.decreased()) == (96, 8, {100: 96})
    with pytest.raises(BatchSizeError, match="rounds down to zero"):
        schedule(micro=4, dp=26, decrease_batch_size_if_needed=True, **kind).check(12)


def test_later_sizes_are_checked_and_past_ones_are_not():
    with pytest.raises(BatchSizeError, match="the size 6 is not a multiple of 4"):
        schedule("0:4 1B:6", dp=4).check()
    schedule("0:2 8:4 24:8", dp=4).check(8)
    with pytest.raises(BatchSizeError, match="the size 2 "):
        schedule("0:2 8:4 24:8", dp=4).check(6)


def test_history_stands_when_the_settings_change():
    resumed = schedule("0:10 40:20", past={"resumed_at": 12, "history": [(1, 0, 2), (3, 4, 4)]})
    assert resumed.phases == [(1, 0, 2), (3, 4, 4), (5, 12, 10), (8, 42, 20)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": "100:16"}, "threshold 0"),
        ({"text": "0:16 1K:32 1000:64"}, "repeats"),
        ({"text": "0:0"}, "size of 0"),
        ({"text": "0:16 5X:32"}, "not a whole number"),
        ({"text": "0-16"}, "not THRESHOLD:SIZE"),
        ({"text": "0:16", "global_batch_size": 16}, "keep one"),
        ({"global_batch_size": 32, "rampup_batch_size": [8, 5, 100]}, "cannot get from 8"),
        ({}, "give global_batch_size"),
    ],
)
def test_a_bad_schedule_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        schedule(**keys)
