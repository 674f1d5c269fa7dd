"""DeepSeek-V3 gives transformers' logits, loss and gradients, goes in and out, and reads the published configs."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from mimotrain import pgroups
from mimotrain.mimo_models import (
    Export,
    ModelDescription,
    ModelError,
    ModelSettings,
    Prompt,
    build_module,
    expert_biases,
    language_parameters,
    starting_weights,
    untrained_weights,
)
from mimotrain.mimo_models.modules.generation import Generation
from mimotrain.pgroups.testing import run_ranks

VOCABULARY, LENGTHS = 50, [70, 1, 33, 9, 2]
TINY = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "vocab_size": VOCABULARY}
TINY |= {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 12, "kv_lora_rank": 10}
TINY |= {"qk_nope_head_dim": 7, "qk_rope_head_dim": 8, "v_head_dim": 6, "rms_norm_eps": 1e-2}
TINY |= {"n_routed_experts": 16, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
# megatron-core would score these groups by their best one.
TINY |= {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "max_position_embeddings": 256}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 0.7,
    "mscale_all_dim": 1.3,
}
CASES = {
    "groups and yarn": {"rope_parameters": YARN | {"rope_theta": 100.0}},
    "as moonlight": {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "wide values": {
        "v_head_dim": 20,
        "rope_interleave": False,
        "first_k_dense_replace": 0,
        "tie_word_embeddings": True,
    },
    "one expert": {"num_experts_per_tok": 1, "norm_topk_prob": False},
    "dense": {"first_k_dense_replace": 3},
}


def stored(folder, **more):
    """Saves a model in which every norm and bias matters, and returns it."""
    torch.manual_seed(0)
    model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**TINY | more))
    for name, values in model.state_dict().items():
        values.add_((0.1 if name.endswith("bias") else 0.2) * torch.randn_like(values))
    model.save_pretrained(folder)
    return model.eval()


def described(**language):
    return ModelDescription.of(ModelSettings(language=language), tokenizer_size=VOCABULARY, seq_length=256)


def built(description):
    world = pgroups.start()
    groups = pgroups.create_groups(world, pgroups.Grid(range(1)))
    pgroups.seed_rngs(groups, 0)
    return build_module(description, "language", groups, device=world.device)[0]


def logical(model, of=torch.Tensor.detach):
    pieces = ((key, piece) for key, own in model.pieces.items() for piece in own)
    return {piece.name: of(model.get_parameter(key))[piece.rows] for key, piece in pieces}


def exported(model, description, folder, dtype=torch.float32):
    weights = logical(model) | expert_biases([model])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])))
    Export(description, list(weights), weights.__getitem__, tokenizer, [0], dtype).write(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits_alone(model, tokens):
    return model(tokens, torch.arange(tokens.size(1))[None], torch.tensor([0, tokens.size(1)]))


def compare(case, folder):
    theirs, description = stored(folder / "in", **CASES[case]), described(from_pretrained=str(folder / "in"))
    ours, (tokens, labels) = built(description), torch.randint(VOCABULARY, (2, 1, sum(LENGTHS)))
    mask = (torch.rand(tokens.shape) < 0.5).float()
    logits = torch.cat([theirs(sample).logits for sample in tokens.split(LENGTHS, dim=1)], dim=1)
    losses = F.cross_entropy(logits[0], labels[0], reduction="none") * mask
    (losses.sum() / mask.sum()).backward()

    row = tokens, torch.cat([torch.arange(length) for length in LENGTHS])[None], torch.tensor([0, *LENGTHS]).cumsum(0)
    torch.testing.assert_close(ours(*row), logits, rtol=1e-4, atol=1e-4)
    ours.summed_loss = True  # So a dense last block takes only the targets.
    torch.testing.assert_close(our_losses := ours(*row, labels, mask), losses, rtol=1e-4, atol=1e-4)
    our_losses.sum().backward()

    back = exported(ours, description, folder / "out")
    torch.testing.assert_close(back(tokens).logits, theirs(tokens).logits, rtol=0, atol=1e-6)
    torch.testing.assert_close(*(load_file(folder / name / "model.safetensors") for name in ("out", "in")))

    for parameter in theirs.parameters():  # Their gradients, saved as weights, come in under our names.
        parameter.data = parameter.grad
    theirs.save_pretrained(folder / "gradients")
    gradients = logical(built(described(from_pretrained=str(folder / "gradients"))))
    torch.testing.assert_close(
        logical(ours, lambda parameter: parameter.grad / mask.sum()), gradients, rtol=1e-4, atol=1e-5
    )
    assert sum(map(torch.numel, gradients.values())) == theirs.num_parameters()
    assert sum(language_parameters(description, 1, 1, 1, 1, 0)) == sum(map(torch.numel, ours.parameters()))


@pytest.mark.parametrize("case", CASES)
def test_a_packed_row_gives_transformers_numbers_for_each_sample_alone(case, tmp_path):
    run_ranks(compare, 1, case, tmp_path, reuse=True)


def from_scratch(folder):
    sizes = {"architecture": "deepseek_v3", "num_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
    experts = {"num_experts": 8, "moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_layer_freq": [0, 1]}
    for index, case in enumerate([{}, {"num_experts": 4}, {**experts, "q_lora_rank": 6, "rope_scaling": YARN}]):
        description = described(**sizes, **case, kv_lora_rank=8, init_method_std=0.2)
        ours, tokens = built(description), torch.randint(VOCABULARY, (1, 80))
        theirs = exported(ours, description, folder / str(index))
        torch.testing.assert_close(logits_alone(ours, tokens), theirs(tokens).logits, rtol=1e-4, atol=1e-4)
        assert not any(bias.any() for bias in expert_biases([ours]).values())
        assert theirs.config.num_mtp_layers == 0
        again = built(described(from_pretrained=str(folder / str(index))))
        assert logits_alone(again, tokens).equal(logits_alone(ours, tokens))


def test_models_from_scratch_export_to_what_computes_the_same(tmp_path):
    run_ranks(from_scratch, 1, tmp_path, reuse=True)


def generate(folder):
    theirs, ours = stored(folder, **CASES["groups and yarn"]), built(described(from_pretrained=str(folder)))
    samples, generation = [torch.randint(VOCABULARY, (1, length)) for length in (9, 2, 5)], Generation(ours)
    logits = generation.start([Prompt(sample) for sample in samples])
    for step in range(4):
        expected = torch.cat([theirs(sample).logits[:, -1] for sample in samples])
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
        if step == 1:
            generation.keep([1, 2])
            samples, logits = samples[1:], logits[1:]
        tokens = logits.argmax(1)
        samples = [torch.cat([sample, token.view(1, 1)], 1) for sample, token in zip(samples, tokens, strict=True)]
        logits = generation.step(tokens.tolist())


def test_the_cache_gives_the_logits_of_whole_samples(tmp_path):
    run_ranks(generate, 1, tmp_path, reuse=True)


def with_multi_token_prediction(folder):
    theirs, file = stored(folder / "in"), folder / "in/model.safetensors"
    # The first of these ends as the model's own embedding does, and the second as any block's norm.
    keys = ("embed_tokens.weight", "input_layernorm.weight", "eh_proj.weight")
    extra = {f"model.layers.3.{key}": torch.rand(2) for key in keys}
    weights = {key: values.clone() for key, values in load_file(file).items()}
    file.unlink()
    save_file(extra | weights, folder / "in/shard.safetensors")
    index = {"weight_map": dict.fromkeys(extra | weights, "shard.safetensors")}
    (folder / "in/model.safetensors.index.json").write_text(json.dumps(index))

    description = described(from_pretrained=str(folder / "in"))
    assert untrained_weights(description.settings.language) == ["model.layers.3.* (multi-token prediction)"]
    back = exported(built(description), description, folder / "out", torch.bfloat16)
    written = load_file(folder / "out/model.safetensors")
    kept = extra | {key: values for key, values in weights.items() if key.endswith("e_score_correction_bias")}
    torch.testing.assert_close({key: written[key] for key in kept}, kept, rtol=0, atol=0)
    assert len(kept) == 5 and written["model.norm.weight"].dtype == torch.bfloat16
    assert back.config.num_mtp_layers == theirs.config.num_mtp_layers == 1


def test_an_export_in_bf16_keeps_the_bias_in_fp32_and_the_weights_that_are_not_trained(tmp_path):
    run_ranks(with_multi_token_prediction, 1, tmp_path, reuse=True)


FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
STRETCH = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
V3 = {"model_type": "deepseek_v3", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
V3 |= {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "vocab_size": 129280}
V3 |= {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
V3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "max_position_embeddings": 163840}
V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "num_experts_per_tok": 8}
V3 |= {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "moe_layer_freq": 1}
V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1, "rope_theta": 10000}
V3 |= {"rope_scaling": STRETCH | {"factor": 40, "beta_fast": 32, "beta_slow": 1}, "quantization_config": FP8}
K2 = V3 | {"model_type": "kimi_k2", "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
K2 |= {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
K2 |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "max_position_embeddings": 131072}
K2 |= {"rope_theta": 50000.0, "rope_scaling": STRETCH | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}}
MOONLIGHT = {key: value for key, value in K2.items() if key not in ("rope_scaling", "quantization_config")}
MOONLIGHT |= {"model_type": "deepseek_v3", "hidden_size": 2048, "intermediate_size": 11264, "num_hidden_layers": 27}
MOONLIGHT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "n_routed_experts": 64}
MOONLIGHT |= {"n_shared_experts": 2, "moe_intermediate_size": 1408, "num_experts_per_tok": 6}
MOONLIGHT |= {"routed_scaling_factor": 2.446, "max_position_embeddings": 8192}


def read(folder, config, **more):
    (folder / "config.json").write_text(json.dumps(config))
    return described(from_pretrained=str(folder), **more)


@pytest.mark.parametrize(("config", "billions"), [(V3, 671), (K2, 1026), (MOONLIGHT, 16)])
def test_the_published_configs_are_read_and_have_transformers_parameter_counts(tmp_path, config, billions):
    description = read(tmp_path, config)
    language, count = description.settings.language, sum(language_parameters(description, 1, 1, 1, 1, 0))
    with torch.device("meta"):
        theirs = transformers.DeepseekV3ForCausalLM(
            transformers.AutoConfig.for_model(**config | {"model_type": "deepseek_v3"})
        )
    assert (language.architecture, count, round(count / 1e9)) == ("deepseek_v3", theirs.num_parameters(), billions)
    mixer = language.family.blocks[0].mixer
    assert mixer.sharpness / mixer.key_size**0.5 == pytest.approx(theirs.model.layers[0].self_attn.scaling)
    frequencies, factor = language.family.rotary(0).frequencies()
    rotary = type(theirs.model.rotary_emb)(theirs.config)
    assert frequencies.equal(rotary.inv_freq) and factor == rotary.attention_scaling


def test_quantised_weights_are_refused(tmp_path):
    description = read(tmp_path, V3)
    for use in (description.settings.check_pretrained, lambda: starting_weights(description, "language")):
        with pytest.raises(ModelError, match=r"quantised \(fp8\) cannot be trained\. Convert them to bf16"):
            use()


@pytest.mark.parametrize(
    "change",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"norm_topk_prob": False},
        {"attention_bias": True},
        {"n_shared_experts": 0},
        {"num_key_value_heads": 8},
        {"num_nextn_predict_layers": 2},
    ],
    ids=str,
)
def test_a_config_that_would_be_computed_wrongly_is_refused(tmp_path, change):
    with pytest.raises(ValueError, match=f"has {next(iter(change))} .*not implemented"):
        read(tmp_path, MOONLIGHT | change, architecture="deepseek_v3")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kv_channels": 8}, "kv_channels and num_query_groups do nothing"),
        ({"moe_layer_freq": 2}, "dense blocks come first"),
        ({"moe_ffn_hidden_size": 8, "moe_shared_expert_intermediate_size": 12}, "must be a multiple of 8"),
        ({"moe_router_num_groups": 3}, "into equal groups"),
        ({"moe_router_num_groups": 8}, "each of 2 or more"),
        ({"moe_router_num_groups": 2, "moe_router_group_topk": 3}, "is more than moe_router_num_groups"),
        ({"moe_router_num_groups": 4, "moe_router_group_topk": 1, "moe_router_topk": 3}, "more than the 2 experts"),
        ({"moe_router_bias_update_rate": 0.01, "lora": {}}, "leave the expert bias as it is"),
        ({"moe_router_load_balancing_type": "seq_aux_loss"}, "does nothing while moe_aux_loss_coeff is 0"),
        ({"num_experts": None, "moe_z_loss_coeff": 0.1}, "moe_z_loss_coeff does nothing without num_experts"),
        ({"num_experts": None, "moe_ffn_hidden_size": 8}, "moe_ffn_hidden_size does nothing without num_experts"),
        ({"architecture": "qwen3_moe", "moe_router_num_groups": 2}, "does nothing for architecture qwen3_moe"),
        ({"architecture": "llama", "kv_lora_rank": 8}, "kv_lora_rank does nothing for architecture llama"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(keys, message):
    sizes = {"architecture": "deepseek_v3", "num_layers": 4, "hidden_size": 16, "num_attention_heads": 2}
    with pytest.raises(ValueError, match=message):
        described(**sizes | {"num_experts": 8} | keys)
