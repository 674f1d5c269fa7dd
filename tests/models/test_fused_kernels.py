"""The fused operations do the work that they claim to save, on real ranks, and change no result."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, configured, long, make_job, merged, parallel, reference, train, train_on_rank
from traffic import Traffic

from mimotrain import pgroups
from mimotrain.mimo_models import BuildOptions, Kernels, ModelDescription, ModelSettings, build_module
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import default_forward_step, pretrain

SHORT = "train.train_iters=2 data.valid=null batch.micro_batch_size=2"
PADDED_VOCABULARY, WIDTH = 384, 32


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("fused"))


def users_step(batches, model):
    return default_forward_step(batches, model)


def train_in_chunks(config, forward_step):
    """The outcome, and how many rows of logits were computed."""
    from mimotrain.mimo_models.layers import cross_entropy, output_layer

    shapes, start = [], cross_entropy.Logits.__init__

    def noted(chunk, *args):
        start(chunk, *args)
        shapes.append(chunk.values.shape)

    output_layer.LOGITS_AT_ONCE, cross_entropy.Logits.__init__ = 1024, noted
    outcome = train_on_rank(config, forward_step)
    assert 512 < max(shape.numel() for shape in shapes) <= 1024
    return outcome, sum(rows for rows, _ in shapes)


@pytest.mark.parametrize(
    ("layout", "forward_step"),
    [
        ("tp=2 sp", default_forward_step),
        ("tp=2 sp", users_step),
        ("fsdp2", default_forward_step),
        long("mfsdp", users_step),
        long("fsdp2", users_step),
        long("mfsdp", default_forward_step),
        long("cp=2", default_forward_step),
    ],
)
def test_the_loss_in_chunks_is_the_whole_loss(job, layout, forward_step):
    config = configured(job, f"{SHORT} {parallel(layout)}")
    outcomes, rows = zip(*run_ranks(train_in_chunks, 2, config, forward_step), strict=True)
    assert_same(merged(outcomes), reference(job, SHORT))
    needed = sum(step.target_tokens for step in outcomes[0].steps) * config.parallel.language.tp
    assert sum(rows) == needed if forward_step is default_forward_step else needed < sum(rows) < 2 * needed


def operations_of(config):
    with Traffic() as operations:
        train_on_rank(config)
    return operations.seen


def test_weight_gradients_are_added_in_place(job):
    [seen] = run_ranks(operations_of, 1, configured(job, f"{SHORT} train.train_iters=1 batch.micro_batch_size=8"))
    for shape, uses in [((PADDED_VOCABULARY, WIDTH), 1), ((96, WIDTH), 4), ((48, 16), 2)]:  # Output, MLP, encoder.
        assert seen["addmm_", shape] == uses
        assert not {("mm", shape), ("add_", shape), ("add", shape), ("embedding_dense_backward", shape)} & seen.keys()


@pytest.mark.parametrize(("ranks", "layout", "width"), [(1, "", 40), long(1, "", 13), long(2, "ep=2", 40)])
def test_experts_add_their_gradients_in_place(job, ranks, layout, width):
    experts = f"model.language.num_experts=6 model.language.ffn_hidden_size={width} model.language.num_layers=1"
    config = configured(job, f"{SHORT} train.train_iters=1 batch.micro_batch_size=4 {experts} {parallel(layout)}")
    seen, held = run_ranks(operations_in_passes, ranks, config)[0], 6 // ranks
    for outputs, inputs in [(2 * width, WIDTH), (WIDTH, width)]:
        assert seen["addmm_", (outputs, inputs)] >= held
        whole = {(held * outputs, inputs), (held, outputs, inputs), (held, inputs, outputs)}
        assert not [name for name, shape in seen if shape in whole]


def operations_in_passes(config):
    """What the forward and backward passes of a run do, without its setting up and its optimizer."""
    from mimotrain.schedules import StepRunner

    traffic, run = Traffic(), StepRunner.launch

    def counted(*args, **kwargs):
        with traffic:
            return run(*args, **kwargs)

    StepRunner.launch = counted
    pretrain(config)
    return traffic.seen


def losses_with_and_without_the_promise(language):
    """Compares both ways on rows with some, one and no targets. Returns the tokens that each MLP saw."""
    [model], seen = build(language), []
    for layer in model.decoder.layers[1::2]:
        layer.mlp.register_forward_pre_hook(lambda mlp, args: seen.append(len(args[0])))
    batch, weights = row([20, 9]), [weight for weight in model.parameters() if weight.requires_grad]
    media = [(torch.arange(2, 6), torch.randn(4, 3 * WIDTH))]  # Two levels of deepstack reach the last block.
    for targets in ([3, 4, 19, 28], [5], []):
        mask, results = torch.zeros(1, 29).index_fill(1, torch.tensor(targets, dtype=torch.long), 1), []
        for model.summed_loss in (False, True):
            losses = model(**batch, loss_mask=mask, media=media)
            results.append([losses, *torch.autograd.grad((losses * mask).sum(), weights)])
        torch.testing.assert_close(*results)
    return seen[2:4]


@pytest.mark.parametrize(
    ("language", "last"),
    [
        ({}, 4),
        ({"architecture": "qwen3_5", "linear_attention_freq": [0, 1], "lora": {"rank": 2}}, 4),
        ({"num_experts": 4}, 29),
    ],
    ids=str,
)
def test_the_last_block_leaves_out_what_is_no_target(language, last):
    assert run_ranks(losses_with_and_without_the_promise, 1, language) == [[29, last]]


def more_operations_with_adapters():
    """What adapters add to a frozen model's passes over a row of 57 tokens."""
    counts = []
    for adapted in (True, False):
        [model] = build({"ffn_hidden_size": 48, "lora": {"rank": 3}})
        for path, module in list(model.named_modules()):
            if not adapted and hasattr(module, "layer"):
                model.set_submodule(path, module.layer)
        with Traffic() as traffic:
            model(**row([50, 7])).sum().backward()
        counts.append(traffic.seen)
    return counts[0] - counts[1]


def test_adapters_touch_wide_activations_only_inside_products():
    [seen] = run_ranks(more_operations_with_adapters, 1)
    wide = [(name, count) for (name, shape), count in seen.items() if shape[0] == 57 and shape[-1] >= WIDTH]
    assert {name for name, _ in wide} == {"addmm_"}
    assert sum(count for _, count in wide) == 2 * 4 * 2  # Blocks x layers x passes.


def penalising(in_loss, batches, model):
    """Takes the gradient of the losses, which must leave no trace, and may add a penalty on two weights."""
    output, loss_function = default_forward_step(batches, model)
    language = model.language_model
    weights = [language.embedding.word_embeddings.weight, language.decoder.layers[1].mlp.linear_fc2.weight]
    if in_loss:
        assert all(grad.any() for grad in torch.autograd.grad(output.sum(), weights, retain_graph=True))

    def penalised(losses):
        loss, count, reports = loss_function(losses)
        return loss + in_loss * count * sum(weight.square().sum() / 2 for weight in weights), count, reports

    return output, penalised


def test_a_users_own_use_of_a_weight_reaches_its_gradient(job):
    still = f"{SHORT} train.train_iters=1 optimizer.lr=0 optimizer.clip_grad=0"
    plain, penalised = (train(job, still, forward_step=partial(penalising, in_loss)) for in_loss in (False, True))
    for name, grad in plain.grads[0].items():
        chosen = name in ("language.embedding.weight", "language.layers.0.mlp.down.weight")
        torch.testing.assert_close(penalised.grads[0][name], grad + chosen * plain.weights[name])


def build(language, encoders=None, tp=1, **options):
    world = pgroups.start()
    groups = pgroups.create_groups(world, pgroups.Grid(range(tp), tp=tp))
    pgroups.seed_rngs(groups, 0)
    sizes = {"num_layers": 2, "hidden_size": WIDTH, "num_attention_heads": 4, "num_query_groups": 2}
    settings = ModelSettings(language=sizes | {"init_method_std": 0.2} | language, encoders=encoders or {})
    description = ModelDescription.of(settings, tokenizer_size=50, seq_length=64)
    build_one = partial(build_module, description, groups=groups, device=world.device, options=BuildOptions(**options))
    return [build_one(name=name)[0] for name in ("language", *settings.encoders)]


def row(lengths, device="cpu"):
    tokens = torch.randint(50, (1, sum(lengths)))
    return {
        "input_ids": tokens.to(device),
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None].to(device),
        "cu_seqlens": torch.tensor([0, *lengths]).cumsum(0),
        "labels": tokens.roll(1).to(device),
    }


def compare_experts(width, dtype):
    """Against a loop over tokens. Expert 0 gets none."""
    [model] = build({"num_experts": 4, "ffn_hidden_size": width}, dtype=dtype)
    layer = model.decoder.layers[1].mlp
    router, up, down = weights = [layer.router.weight, layer.experts.linear_fc1.weight, layer.experts.linear_fc2.weight]
    tokens = torch.rand(9, 1, WIDTH).to(router).requires_grad_()
    router.data[0] = -1

    def one(token):
        scores, chosen = (router.float() @ token).topk(2)
        ups, downs = up.float().view(4, 2, width, WIDTH)[chosen], down.float().view(4, WIDTH, width)[chosen]
        inner = F.silu(ups[:, 0] @ token) * (ups[:, 1] @ token)
        return scores.softmax(0) @ (downs @ inner[:, :, None]).squeeze(2)

    with Traffic() as operations:
        found = layer(tokens, torch.tensor([0, len(tokens)]), len(tokens))[0]
    assert sum(count for (name, _), count in operations.seen.items() if name == "_grouped_mm") == 2 * (width == 48)
    assert not [name for name, shape in operations.seen if len(shape) == 3 and shape[0] == 4]  # No weight is copied.
    expected = torch.stack([one(token) for token in tokens[:, 0].float()])[:, None]
    results = [[y, *torch.autograd.grad(y.square().sum(), [tokens, *weights])] for y in (found.float(), expected)]
    assert not results[0][3][: 2 * width].any()
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 5e-2) * theirs.norm()


@pytest.mark.parametrize("width", [48, 13])  # torch's grouped product refuses the second.
def test_experts_run_as_one_grouped_product(width):
    run_ranks(compare_experts, 1, width, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [48, 13])
def test_grouped_experts_in_bf16(gpu_backend, width):
    run_ranks(compare_experts, 1, width, torch.bfloat16, backend=gpu_backend)


def dropped_in_a_residual_sum():
    [model] = build({"hidden_dropout": 0.5}, tp=2, sequence_parallel=True)
    return model.decoder.layers[0]._add(torch.zeros(64), torch.ones(64), None)


def test_the_parts_of_a_sequence_draw_their_own_dropout():
    assert not torch.equal(*run_ranks(dropped_in_a_residual_sum, 2))


def attention_calls():
    """Runs the GPU's branch on a stand-in for flash attention, and notes the key heads and whether cuDNN is allowed."""
    from torch.nn.attention import varlen

    from mimotrain.mimo_models.layers import kernels
    from mimotrain.mimo_models.layers.attention import core as attention

    calls, plain = [], F.scaled_dot_product_attention

    def noted(query, key, value, **options):
        calls.append(("plain", key.size(1), torch.backends.cuda.cudnn_sdp_enabled()))
        return plain(query, key, value, **options)

    def flash(query, key, value, bounds, key_bounds, longest, longest_key, *, window_size, enable_gqa, causal=True):
        calls.append(("varlen", key.size(1), torch.backends.cuda.cudnn_sdp_enabled()))
        samples = [[x[a:b].transpose(0, 1) for x in (query, key, value)] for a, b in pairwise(bounds.tolist())]
        return torch.cat([plain(*qkv, is_causal=causal, enable_gqa=enable_gqa).transpose(0, 1) for qkv in samples])

    [model], ragged, cpu = build({"num_layers": 1}), row([5, 64, 9]), torch.device("cpu")
    expected = model(**ragged)
    varlen.varlen_attn = partial(flash, causal=False)
    assert kernels.probed_varlen(cpu, torch.bfloat16, 8) is None
    varlen.varlen_attn = flash
    kernel = kernels.probed_varlen(cpu, torch.bfloat16, 8)
    attention.varlen_attention, F.scaled_dot_product_attention = lambda *unused: kernel, noted
    calls.clear()
    torch.testing.assert_close(model(**ragged), expected)
    model(**row([64, 64]))
    model(**row([7]))
    return calls


def test_ragged_rows_take_flash_attention_and_full_ones_may_take_cudnn():
    assert run_ranks(attention_calls, 1) == [[("varlen", 2, False), ("plain", 2, True), ("varlen", 2, False)]]


def compilations(language, backend, dtype=torch.float32):
    """The graphs that exist after each of 100 ragged rows, whose losses and gradients must be the eager ones."""
    from torch._dynamo.utils import counters

    torch.compile = partial(torch.compile, backend=backend)
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    encoders = {"image": {"type": "clip", **sizes}}
    pairs = [build(language, encoders, dtype=dtype, kernels=Kernels(compile=on)) for on in (False, True)]
    device, counts = pgroups.training_device(), []
    for number in range(100):
        images, lengths = 2 + number % 5, torch.randint(1, 64, (1 + number % 4,)).tolist()
        batch, pixels = row([4 * images, *lengths], device), torch.randn(images, 3, 8, 8)
        mask, results = (torch.rand(batch["labels"].shape) < (number + 50) / 200).float(), []
        for model, encoder in pairs[number % 10 > 0 :]:
            media = [(torch.arange(4 * images, device=device), encoder({"pixel_values": pixels}, [4] * images))]
            losses = model(**batch, loss_mask=mask, media=media)
            weights = [*model.parameters(), *encoder.parameters()]
            grads = torch.autograd.grad(losses.sum(), weights, retain_graph=number == 1)
            results.append([losses, torch.cat([grad.flatten() for grad in grads]).float()])
        for eager, compiled in zip(results[0], results[-1], strict=True):
            assert (compiled - eager).norm() <= (1e-5 if dtype == torch.float32 else 5e-2) * eager.norm()
        counts.append(counters["stats"]["unique_graphs"])
    assert not counters["graph_break"]
    return counts


# Rotation, SwiGLU, the encoder's activation and residual sum, and the two halves of the loss.
SIX_GRAPHS = [[6] * 100]


@pytest.mark.parametrize(
    ("language", "backend"),
    [
        ({"num_layers": 1, "architecture": "qwen3"}, "aot_eager"),
        long({}, "inductor"),
        long({"architecture": "qwen3", "num_experts": 4}, "inductor"),
    ],
    ids=str,
)
def test_rows_of_new_lengths_compile_nothing(language, backend):
    assert run_ranks(compilations, 1, language, backend, timeout=600) == SIX_GRAPHS


@pytest.mark.gpu
def test_rows_of_new_lengths_compile_nothing_on_a_gpu(gpu_backend):
    arguments = {"architecture": "qwen3"}, "inductor", torch.bfloat16
    assert run_ranks(compilations, 1, *arguments, timeout=300, backend=gpu_backend) == SIX_GRAPHS
