"""With the same weights, our modules give transformers' logits, loss and gradients."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from mimotrain import pgroups
from mimotrain.mimo_models import ModelDescription, ModelSettings, Preprocessor, build_module, fill
from mimotrain.pgroups.testing import run_ranks

VOCABULARY, IMAGE = 50, 49
LANGUAGE = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2, "ffn_hidden_size": 40}
THEIR_NAMES = {
    "language.embedding": "embed_tokens",
    "language.output": "lm_head",
    "language.final_norm": "norm",
    r"language\.(layers\.\d)\.attention_norm": r"\1.input_layernorm",
    r"language\.(layers\.\d)\.mlp_norm": r"\1.post_attention_layernorm",
    r"language\.(layers\.\d)\.attention\.(\w)\w+": r"\1.self_attn.\2_proj",
    r"language\.(layers\.\d)\.mlp\.(\w+)": r"\1.mlp.\2_proj",
    "image.projector.up": "linear_1",
    "image.projector.down": "linear_2",
    "image.patch_embedding": "patch_embedding",
    "image.position_embedding": "position_embedding.weight",
    "image.class_token": "class_embedding",
    "image.input_norm": "pre_layrnorm",
    r"image\.(layers\.\d)\.attention_norm": r"encoder.\1.layer_norm1",
    r"image\.(layers\.\d)\.mlp_norm": r"encoder.\1.layer_norm2",
    r"image\.(layers\.\d)\.attention\.output": r"encoder.\1.self_attn.out_proj",
    r"image\.(layers\.\d)\.attention\.(\w)\w+": r"encoder.\1.self_attn.\2_proj",
    r"image\.(layers\.\d)\.mlp\.up": r"encoder.\1.mlp.fc1",
    r"image\.(layers\.\d)\.mlp\.down": r"encoder.\1.mlp.fc2",
}

WHISPER_NAMES = {
    "sinusoids": "embed_positions.weight",
    "^final_norm": "layer_norm",
    "attention_norm": "self_attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    "attention.output": "self_attn.out_proj",
    r"attention\.(\w)\w+": r"self_attn.\1_proj",
    "mlp.up": "fc1",
    "mlp.down": "fc2",
}


def their_parameter(model, name):
    suffix = next(re.sub(ours, theirs, name) for ours, theirs in THEIR_NAMES.items() if re.match(ours, name))
    (found,) = (
        parameter
        for key, parameter in model.named_parameters()
        if f".{key}".endswith(f".{suffix}") and (name.startswith("image") or "vision" not in key)
    )
    return found


def their_model(vision, tied, feature_layer):
    text = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        tie_word_embeddings=tied,
    )
    if not vision:
        return transformers.LlamaForCausalLM(text)
    kind = transformers.CLIPVisionConfig if vision == "clip" else transformers.SiglipVisionConfig
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=kind(**sizes, image_size=8, patch_size=4, layer_norm_eps=1e-5),
        text_config=text,
        image_token_index=IMAGE,
        vision_feature_layer=feature_layer,
        vision_feature_select_strategy="default" if vision == "clip" else "full",
        tie_word_embeddings=tied,
    )
    return transformers.LlavaForConditionalGeneration(config)


def build(settings):
    world = pgroups.start()
    groups = pgroups.create_groups(world, pgroups.Grid(range(1)))
    pgroups.seed_rngs(groups, 0)
    description = ModelDescription.of(ModelSettings(**settings), tokenizer_size=VOCABULARY, seq_length=256)
    names = ["language", *settings.get("encoders", ())]
    return {name: build_module(description, name, groups, device=world.device)[0] for name in names}


def row(samples):
    return {
        "input_ids": torch.cat(samples)[None],
        "position_ids": torch.cat([torch.arange(len(sample)) for sample in samples])[None],
        "cu_seqlens": torch.tensor([0, *map(len, samples)]).cumsum(0),
    }


def compare(vision, tied, feature_layer, lengths):
    settings = {"language": LANGUAGE | {"share_embeddings_and_output_weights": tied}}
    if vision:
        sizes = {"num_layers": 3, "hidden_size": 16, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        settings["encoders"] = {"image": {"type": vision, "feature_layer": feature_layer, **sizes}}
    ours, theirs = build(settings), their_model(vision, tied, feature_layer)
    for parameter in theirs.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))  # So that biases and norms matter.
    for module in ours.values():
        fill(module, lambda piece: their_parameter(theirs, piece.name)[piece.box])

    samples = [torch.randint(IMAGE, (length,)) for length in lengths]
    pixels = [torch.randn(index % 3 if vision else 0, 3, 8, 8) for index in range(len(samples))]
    for sample, images in zip(samples, pixels, strict=True):
        sample[1 : 1 + 4 * len(images)] = IMAGE
    labels, mask = torch.randint(IMAGE, (1, sum(lengths))), (torch.rand(1, sum(lengths)) < 0.4).float()

    # transformers sees each sample alone.
    inputs = [{"pixel_values": images} if len(images) else {} for images in pixels]
    logits = torch.cat([theirs(sample[None], **more).logits[0] for sample, more in zip(samples, inputs, strict=True)])
    losses = F.cross_entropy(logits, labels[0], reduction="none") * mask
    (losses.sum() / mask.sum()).backward()

    batch = row(samples)
    if vision:
        images = torch.cat(pixels)
        features = ours["image"]({"pixel_values": images}, [4] * len(images))
        batch["media"] = [((batch["input_ids"][0] == IMAGE).nonzero()[:, 0], features)]
    torch.testing.assert_close(ours["language"](**batch)[0], logits, rtol=1e-4, atol=1e-4)
    our_losses = ours["language"].eval()(**batch, labels=labels, loss_mask=mask)
    torch.testing.assert_close(our_losses, losses, rtol=1e-4, atol=1e-4)
    assert torch.equal(ours["language"].first_choices, logits.argmax(1) * mask.long())
    (our_losses.sum() / mask.sum()).backward()

    compared = set()
    for module in ours.values():
        for key, pieces in module.pieces.items():
            for piece in pieces:
                parameter = their_parameter(theirs, piece.name)
                compared.add(parameter)
                ours_grad = module.get_parameter(key).grad[piece.rows]
                torch.testing.assert_close(ours_grad, parameter.grad[piece.box], rtol=1e-4, atol=1e-5)
    assert compared == {parameter for parameter in theirs.parameters() if parameter.grad is not None}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("lengths", [[12, 12, 12], [130, 9, 70, 100], [1, 17, 5, 16, 2, 5, 13]], ids=str)
def test_llama(tied, lengths):
    run_ranks(compare, 1, None, tied, -1, lengths)


@pytest.mark.parametrize("vision", ["clip", "siglip"])
@pytest.mark.parametrize("feature_layer", [-1, -2])
def test_llava(vision, feature_layer):
    run_ranks(compare, 1, vision, False, feature_layer, [11, 14, 20, 10, 9])


def compare_whisper():
    sizes = {"num_mel_bins": 16, "max_source_positions": 10}
    config = transformers.WhisperConfig(
        d_model=16, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=64, **sizes
    )
    theirs = WhisperEncoder(config)
    encoder = {"type": "whisper", "num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, **sizes}
    ours = build({"language": LANGUAGE, "encoders": {"audio": encoder | {"projector": {"type": "linear"}}}})["audio"]
    torch.testing.assert_close(ours.stem.sinusoids, theirs.embed_positions.weight)
    for parameter in theirs.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    projector = torch.nn.Linear(16, 32)
    weights = theirs.state_dict() | {f"projector.linear.{key}": x for key, x in projector.state_dict().items()}

    def source(piece):
        name = piece.name.removeprefix("audio.")
        for old, new in WHISPER_NAMES.items():
            name = re.sub(old, new, name)
        return torch.zeros(piece.shape)[piece.box] if name.endswith("k_proj.bias") else weights[name][piece.box]

    fill(ours, source)
    preprocessor, sizes = Preprocessor(ours.settings), [3200, 7, 321]
    clips = torch.stack([preprocessor.prepare(torch.randn(size).numpy())["input_features"] for size in sizes])
    lengths = [preprocessor.count(size) for size in sizes]
    assert lengths == [10, 1, 2]
    states = theirs(clips).last_hidden_state
    expected = projector(torch.cat([state[:length] for state, length in zip(states, lengths, strict=True)]))
    torch.testing.assert_close(ours({"input_features": clips}, lengths), expected, rtol=1e-4, atol=1e-4)


def test_whisper():
    run_ranks(compare_whisper, 1)


def logits_of_b():
    model = build({"language": LANGUAGE | {"init_method_std": 0.3}})["language"]
    a, b = torch.randint(IMAGE, (9,)), torch.randint(IMAGE, (6,))
    changed = torch.cat([a[:4], a[4:5] + 1, a[5:]])
    return [model(**row(samples))[0, -6:].detach() for samples in ([b], [a, b], [changed, b])]


def test_samples_in_a_row_do_not_see_each_other():
    [(alone, packed, changed)] = run_ranks(logits_of_b, 1)
    torch.testing.assert_close(packed, alone)
    assert torch.equal(changed, packed)


def frozen_features():
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    encoder = {"type": "clip", "frozen": True, "projector": {"type": "linear", "frozen": True}, **sizes}
    features = build({"language": LANGUAGE, "encoders": {"image": encoder}})["image"](
        {"pixel_values": torch.randn(2, 3, 8, 8)}, [4, 4]
    )
    return tuple(features.shape), features.requires_grad


def test_a_frozen_encoder_keeps_no_graph():
    assert run_ranks(frozen_features, 1) == [((8, 32), False)]
