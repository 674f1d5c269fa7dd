"""The runner with a model that is one linear layer, against plain autograd."""

import pytest
import torch
from megatron.core.transformer import TransformerConfig

from mimotrain import pgroups
from mimotrain.pgroups.testing import run_ranks
from mimotrain.schedules import StepRunner, norms, shards_of, wrap

ROWS = [torch.arange(3.0 * length).view(1, length, 3) / 10 for length in (1, 9, 4, 2)]


class Squares(torch.nn.Module):
    vp_stage = None

    def __init__(self):
        super().__init__()
        self.config = TransformerConfig(
            num_layers=1, hidden_size=3, num_attention_heads=1, calculate_per_token_loss=True, cuda_graph_modules=[]
        )
        self.weight = torch.nn.Parameter(torch.tensor([1.0, -2.0, 0.5]))

    def set_input_tensor(self, tensor):
        pass

    def forward(self, rows, *unused):
        return (rows @ self.weight).square()


def forward_step(batches, model):
    return model(next(batches), None, None), lambda losses: (losses.sum(), losses.numel(), {})


def one_step():
    world = pgroups.start()
    module = wrap([Squares()], pgroups.create_groups(world, pgroups.Grid(range(world.size))))
    result = StepRunner({"language": module}, world.device).run(
        forward_step, ROWS[world.rank :: world.size], training=True
    )
    norm = norms({"language": shards_of(module)}, "weight", world.device)["language"]
    return result.loss_sum, result.targets, module.unwrapped[0].weight.main_grad, norm


@pytest.mark.parametrize("nproc", [1, 2, 4])
def test_losses_and_gradients_are_sums_over_every_target(nproc):
    model = Squares()
    expected = model(torch.cat(ROWS, dim=1)).sum()
    expected.backward()
    for loss, targets, grad, norm in run_ranks(one_step, nproc):
        assert (loss, targets, norm) == pytest.approx((expected.item(), 16, 5.25**0.5))
        torch.testing.assert_close(grad, model.weight.grad)
