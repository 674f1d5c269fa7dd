from itertools import accumulate

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mimotrain.mimo_models import Preprocessor
from mimotrain.mimo_models.layers.attention.packing import batches_of
from mimotrain.mimo_models.settings import EncoderSettings


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=40))
def test_attention_costs_what_the_samples_cost(lengths):
    plan = batches_of(tuple(accumulate(lengths, initial=0)), torch.device("cpu"))
    row = torch.arange(sum(lengths))
    assert torch.equal(plan.join(plan.split(row)), row)
    assert sum(count * length**2 for count, length in plan.shapes) <= 2.1 * sum(length**2 for length in lengths)


def test_padded_batches_give_each_sample_its_own_gradients():
    lengths = [9, 3, 8, 1, 7, 4, 9]
    plan, row = batches_of(tuple(accumulate(lengths, initial=0)), torch.device("cpu")), torch.randn(sum(lengths), 2)
    assert len(plan.padding) == 4
    row.requires_grad_()
    ours = plan.join([batch.cumsum(1).sin() for batch in plan.split(row)])  # Causal, as attention is.
    theirs = torch.cat([sample.cumsum(0).sin() for sample in row.split(lengths)])
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), row)] for y in (ours, theirs)))


def test_the_channel_axis_of_a_thin_image_is_not_guessed():
    for kind in ("clip", "siglip"):
        sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        prepare = Preprocessor(EncoderSettings(type=kind, **sizes)).prepare
        expected = prepare(Image.new("RGB", (8, 8), (200, 90, 10)))
        for size in [(1, 1), (313, 1), (3, 3)]:
            torch.testing.assert_close(prepare(Image.new("RGB", size, (200, 90, 10))), expected)
