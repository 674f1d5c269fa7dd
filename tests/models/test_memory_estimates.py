"""The activations that `plan` counts are the bytes that autograd saves."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import long
from PIL import Image
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mimotrain import pgroups
from mimotrain.data_collate import MediaSize
from mimotrain.mimo_models import (
    BuildOptions,
    Kernels,
    LayerNumerics,
    ModelDescription,
    ModelSettings,
    Preprocessor,
    build_module,
    encoder_memory,
    language_memory,
)
from mimotrain.mimo_models.families.base.encoder import EncoderFamily
from mimotrain.mimo_models.families.base.language import LanguageFamily
from mimotrain.pgroups.testing import run_ranks

LENGTH = 128
SIZES = {"hidden_size": 256, "num_attention_heads": 8, "num_query_groups": 2, "ffn_hidden_size": 512}
EXPERTS = {"num_experts": 16, "moe_router_topk": 4, "moe_ffn_hidden_size": 96}
HYBRID = {"linear_attention_freq": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
LATENT = {"num_query_groups": None, "q_lora_rank": 96, "kv_lora_rank": 64, "qk_head_dim": 32, "v_head_dim": 32}
LATENT |= {"qk_pos_emb_head_dim": 16, **EXPERTS}
SMALL_ENCODER = {"type": "clip", "num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}


def saved_bytes(model, run):
    """The bytes of the distinct storages, other than weights, that autograd keeps for `run()`."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = run()
    assert output.requires_grad
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def living_bytes(model, run):
    """The same from the storages that outlive `run()`. Fixed tiles have hooks of their own, which would hide ours."""
    storages = {}

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            made = (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            storages.update((StorageWeakRef(storage), storage.nbytes()) for storage in made)
            return result

    with Noting():
        output = run()
    assert output.requires_grad
    weights = {StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()}
    return sum(size for storage, size in storages.items() if not storage.expired() and storage not in weights)


class InTiles(LayerNumerics):
    def __init__(self, tiles):
        super().__init__()
        self.tiles = tiles

    def virtual_layout(self, module):
        return self.tiles


def language_ratio(architecture, keys, groups, compiled, tiles):
    """Estimated over saved bytes, for what two more blocks add."""
    keys = LATENT | keys if architecture == "deepseek_v3" else keys
    keys = SIZES | (EXPERTS if "moe" in architecture else {}) | (HYBRID if "qwen3_5" in architecture else {}) | keys
    keys |= {"kv_channels": 64} if "qwen3" in architecture else {}
    tp, cp, ep = groups.tp.size(), groups.cp.size(), groups.ep.size()
    kernels, numerics = Kernels(compile=compiled), tiles and InTiles(tiles)
    options = BuildOptions(torch.bfloat16, sequence_parallel=tp > 1, kernels=kernels, numerics=numerics)
    # Each tile keeps copies of some small weights, which only a short row would notice. No sample spans a block's
    # parts, for which a CPU, unlike a GPU, would keep a mask.
    measure, length = (living_bytes, 4 * LENGTH) if tiles else (saved_bytes, LENGTH)
    bounds = torch.arange(0, length + 1, LENGTH)
    tokens, found = torch.arange(length)[None] % LENGTH, []
    media = [(torch.arange(1), torch.ones(1, 256, dtype=torch.bfloat16, requires_grad=True))]
    for layers in (2, 4):
        language = keys | {"architecture": architecture, "num_layers": layers}
        settings = ModelSettings(language=language, encoders={"image": SMALL_ENCODER})
        description = ModelDescription.of(settings, tokenizer_size=LENGTH, seq_length=LENGTH)
        [model] = build_module(description, "language", groups, device=torch.device("cpu"), options=options)
        saved = torch.tensor(measure(model, partial(model, tokens, tokens, bounds, media=media)))
        dist.all_reduce(saved)  # The routers do not share tokens out evenly.
        estimate = language_memory(
            description,
            **{"stage": 0, "tp": tp, "cp": cp, "ep": ep, "pp": 1, "vpp": 1, "dp": ep},
            micro_batch_size=length // LENGTH,
            micro_batches=1,
            recompute=False,
            value_bytes=2,
            virtual_layout=tiles,
        )
        found.append((estimate.activations, int(saved) / dist.get_world_size()))
    return (found[1][0] - found[0][0]) / (found[1][1] - found[0][1])


def language_ratios(cases, axes, compiled=False, tiles=None):
    torch.compile = partial(torch.compile, backend="aot_eager")
    groups = pgroups.create_groups(pgroups.start(), pgroups.Grid(range(dist.get_world_size()), **axes))
    pgroups.seed_rngs(groups, 0)
    return {f"{name} {keys}": language_ratio(name, keys, groups, compiled, tiles) for name, keys in cases}


def assert_close_and_safe(ratios):
    assert not {case: ratio for case, ratio in ratios.items() if not 0.97 < ratio < 1.1}


def test_every_language_family():
    assert_close_and_safe(*run_ranks(language_ratios, 1, [(name, {}) for name in LanguageFamily.registry], {}))


def test_adapters_frozen_weights_and_dropout():
    variants = [{"lora": {"rank": 4}}, {"lora": {"rank": 4, "dropout": 0.1}}, {"frozen": True}, {"hidden_dropout": 0.1}]
    cases = [(name, keys) for name in ("llama", "qwen3_moe", "deepseek_v3") for keys in variants]
    assert_close_and_safe(*run_ranks(language_ratios, 1, cases, {}))


@pytest.mark.parametrize("axis", ["tp", long("cp"), long("ep")])
def test_split_layers(axis):
    cases = [("qwen3_moe", {}), ("qwen3", {"num_query_groups": 1}), ("qwen3_5_moe", {}), ("deepseek_v3", {})]
    assert_close_and_safe(run_ranks(language_ratios, 2, cases[: 1 if axis == "ep" else None], {axis: 2})[0])


@pytest.mark.long
def test_compiled_kernels():
    cases = [("llama", {}), ("qwen3_moe", {}), ("deepseek_v3", {})]
    assert_close_and_safe(*run_ranks(partial(language_ratios, compiled=True), 1, cases, {}, timeout=300))


@pytest.mark.parametrize("axis", ["tp", long("cp"), long("ep")])
def test_fixed_tiles(axis):
    cases = [("qwen3", {"num_query_groups": 1}), ("qwen3_moe", {}), ("deepseek_v3", {})]
    if axis != "tp":
        cases += [("qwen3_5_moe", {}), ("qwen3_moe", {"frozen": True}), ("qwen3_moe", {"lora": {"rank": 4}})]
    own = [case for case in cases if axis != "ep" or "moe" in case[0]]
    assert_close_and_safe(run_ranks(partial(language_ratios, tiles=(2, 2)), 2, own, {axis: 2}, timeout=300)[0])


@pytest.mark.long
@pytest.mark.parametrize("tp", [1, 2])
def test_more_slices_than_ranks_and_key_heads(tp):
    more_heads = {"linear_num_key_heads": 4}
    cases = [("llama", {}), ("llama", {"hidden_dropout": 0.1}), ("qwen3_moe", {})]
    cases += [("qwen3_5", more_heads), ("qwen3_5_moe", more_heads), ("deepseek_v3", {})]
    assert_close_and_safe(run_ranks(partial(language_ratios, tiles=(4, 1)), tp, cases, {"tp": tp}, timeout=300)[0])


def encoder_ratio(kind, groups, compiled, lora):
    """Estimated over saved bytes, for what two more blocks add for one item of 64 positions."""
    keys, item, size = {"image_size": 128}, Image.new("RGB", (128, 128)), MediaSize(128, 128)
    if kind == "whisper":
        keys, item, size = {"max_source_positions": 64}, np.zeros(16_000, np.float32), MediaSize(samples=16_000)
    elif kind in ("idefics3", "smolvlm"):
        keys |= {"processor": {"do_image_splitting": False}}
    elif kind.startswith("qwen"):
        keys = {"patch_size": 16, "processor": {"min_pixels": 1024}}
        keys |= {"options": {"deepstack_visual_indexes": [0]}} if kind == "qwen3_vl" else {}
    keys |= {"type": kind, "hidden_size": 128, "num_attention_heads": 4, "ffn_hidden_size": 512, "lora": lora}
    options, found = BuildOptions(torch.bfloat16, kernels=Kernels(compile=compiled)), []
    for layers in (2, 4):
        settings = ModelSettings(language=SIZES | {"num_layers": 1}, encoders={"own": keys | {"num_layers": layers}})
        description, own = ModelDescription.of(settings, tokenizer_size=9, seq_length=LENGTH), settings.encoders["own"]
        [encoder] = build_module(description, "own", groups, device=torch.device("cpu"), options=options)
        media = Preprocessor(own)
        inputs, lengths = media.prepare_units(item), [media.layout(size).count]
        estimate = encoder_memory(
            description,
            "own",
            tp=groups.tp.size(),
            replicas=1,
            items_at_once=1,
            micro_batches_in_flight=1,
            recompute=False,
            value_bytes=2,
        )
        positions = 64 + (kind in ("clip", "dinov2"))
        saved = saved_bytes(encoder, partial(encoder, inputs, lengths))
        found.append((estimate.activations / own.positions, saved / positions))
    return (found[1][0] - found[0][0]) / (found[1][1] - found[0][1])


def encoder_ratios(kinds, compiled=False, lora=None):
    torch.compile, ranks = partial(torch.compile, backend="aot_eager"), range(pgroups.start().size)
    groups = pgroups.create_groups(pgroups.start(), pgroups.Grid(ranks, tp=len(ranks)))
    pgroups.seed_rngs(groups, 0)
    return {kind: encoder_ratio(kind, groups, compiled, lora) for kind in kinds}


def test_every_encoder_family():
    assert_close_and_safe(*run_ranks(encoder_ratios, 1, [kind for kind in EncoderFamily.registry if ":" not in kind]))


@pytest.mark.long
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_encoders_with_adapters(dropout):
    ratios = partial(encoder_ratios, lora={"rank": 4, "dropout": dropout})
    assert_close_and_safe(*run_ranks(ratios, 1, ["siglip", "whisper", "smolvlm", "qwen3_vl"]))


@pytest.mark.long
def test_tensor_parallelism_splits_only_encoders_on_megatron_core():
    assert_close_and_safe(run_ranks(encoder_ratios, 2, ["siglip", "clip", "smolvlm"])[0])
