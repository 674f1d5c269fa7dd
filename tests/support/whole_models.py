"""Small whole models, records with images of many shapes and videos, and transformers' own results on them."""

import json
import re

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from harness import conversation
from PIL import Image
from pretrained import SIZES, TEXT, stored

from mimotrain.data_collate import load_tokenizer

SHAPES = [(40, 12), (9, 30), (16, 16), (33, 31)]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<' + part.type + '>' }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def store_smolvlm(folder, kind):
    """Saves a SmolVLM with tiles of 16 pixels and 4 tokens, and its processor. Returns the model."""
    prefix = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[kind]
    tokenizer, tiles = load_tokenizer("bytes"), [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    tokenizer.add_tokens(
        ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles], special_tokens=True
    )
    tokenizer.chat_template = _TEMPLATE
    config = transformers.AutoConfig.for_model(
        kind,
        vision_config=SIZES | {"hidden_size": 16, "image_size": 16, "patch_size": 4},
        text_config=TEXT | {"model_type": "llama", "vocab_size": len(tokenizer), "num_hidden_layers": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        scale_factor=2,
    )
    model = stored(transformers.AutoModelForImageTextToText.from_config(config), folder)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    parts = {"image_processor": getattr(transformers, f"{prefix}ImageProcessor")(**sizes), "tokenizer": tokenizer}
    if kind == "smolvlm":
        parts["video_processor"] = transformers.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=3)
    getattr(transformers, f"{prefix}Processor")(**parts, image_seq_len=4, chat_template=_TEMPLATE).save_pretrained(
        folder
    )
    return model


QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|eos|>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def store_qwen(folder, kind):
    """Saves one of Qwen's whole models, with patches of 4 pixels, and its processor. Returns the model."""
    torch.manual_seed(1)  # Or its weights, and so its rounding errors, would depend on the tests that ran before.
    tokenizer, old = load_tokenizer("bytes"), kind == "qwen2_5_vl"
    # For Qwen3.5, `AutoTokenizer` would add the last one itself.
    tokenizer.add_tokens([*QWEN_TOKENS, "<|endoftext|>"], special_tokens=True)
    tokenizer.chat_template, tokenizer.image_token = _QWEN_TEMPLATE, "<|image_pad|>"
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = TEXT | {"vocab_size": len(tokenizer), "num_hidden_layers": 4, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
    vision |= {"window_size": 16, "fullatt_block_indexes": [1]} if old else {"num_position_embeddings": 9}
    if kind.startswith("qwen3_vl"):
        text, vision = text | {"head_dim": 8}, vision | {"deepstack_visual_indexes": [0, 1, 2]}
    if kind.startswith("qwen3_5"):
        text |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"] * 2}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    if kind.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        text |= {"shared_expert_intermediate_size": 16} if kind == "qwen3_5_moe" else {}
    names = ("vision_start", "vision_end", "image", "video")
    ids = dict(zip((f"{name}_token_id" for name in names), tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision | {"out_hidden_size": 32}, **ids
    )
    model = stored(transformers.AutoModelForImageTextToText.from_config(config), folder)
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 128, "longest_edge": 800})
    sampling = {"patch_size": 4, "fps": 2, "do_sample_frames": True, "cap_pixels_per_frame": False}
    videos = getattr(transformers, f"Qwen{2 if old else 3}VLVideoProcessor")(
        **sampling, size={"shortest_edge": 128, "longest_edge": 1600}
    )
    processor = transformers.Qwen2_5_VLProcessor if old else transformers.Qwen3VLProcessor
    processor(images, tokenizer, videos, chat_template=_QWEN_TEMPLATE).save_pretrained(folder)
    return model


GEMMA_TOKENS = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_GEMMA_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content | trim }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}<start_of_image>"
    "{% elif part.type == 'text' %}{{ part.text | trim }}{% endif %}{% endfor %}{% endif %}<|eos|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
GEMMA_TEXT = {
    "num_hidden_layers": 4,
    "head_dim": 12,
    "query_pre_attn_scalar": 5,
    "sliding_window_pattern": 2,
    "rope_theta": 300.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    "pad_token_id": None,
}
"""In the keys of the published configs."""


def store_gemma(folder, window=6):
    """Saves a Gemma 3 whose images have 9 tokens, and its processor. Returns the model."""
    torch.manual_seed(1)
    plain = load_tokenizer("bytes")
    plain.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=GEMMA_TOKENS)
    tokenizer.chat_template = _GEMMA_TEMPLATE
    config = transformers.Gemma3Config(
        text_config=TEXT | GEMMA_TEXT | {"vocab_size": len(tokenizer), "sliding_window": window},
        vision_config=SIZES | {"hidden_size": 16, "image_size": 24, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=9,
        **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in GEMMA_TOKENS.items()},
    )
    model = stored(transformers.AutoModelForImageTextToText.from_config(config), folder)
    images = transformers.Gemma3ImageProcessor(size={"height": 24, "width": 24}, image_mean=0.4)
    transformers.Gemma3Processor(images, tokenizer, _GEMMA_TEMPLATE, image_seq_length=9).save_pretrained(folder)
    return model


def write_video(path, shape, frames):
    import av

    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", rate=10, width=shape[0], height=shape[1])
        for pixels in np.random.default_rng(frames).integers(256, size=(frames, *shape[::-1], 3), dtype=np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def ragged_job(folder, source=None, videos=True):
    """Writes a config whose every step takes all four records: two images, text alone, one image, and a video."""
    for number, (width, height) in enumerate(SHAPES):
        pixels = np.random.default_rng(number).integers(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    write_video(folder / "clip.mp4", (24, 16), frames=32)
    last = {"video": ["clip.mp4"]} if videos else {"image": ["3.png"]}
    records = [
        conversation("<image>or<image>?", "The first.", image=["0.png", "1.png"]),
        conversation("No picture?", "None at all."),
        conversation("See <image>", "Yes.", image=["2.png"]),
        conversation(f"<{next(iter(last))}>And?", "Noise.", **last),
    ]
    (folder / "train.json").write_text(json.dumps(records))
    config = {
        "output_dir": "run",
        "precision": "fp32",
        "model": {"from_pretrained": source},
        "data": {"train": "train.json", "valid": "train.json", "seq_length": 512},
        "batch": {"micro_batch_size": 2, "global_batch_size": 4},
        "train": {"train_iters": 2},
        "optimizer": {"lr": 1e-3, "lr_decay_style": "constant"},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    return folder / "job.yaml"


def their_inputs(processor, record, folder):
    """Returns the processor's tensors for a whole record, and the number of tokens before its answer."""
    question, answer = (turn["value"] for turn in record["conversations"])
    texts = filter(None, re.split("(<image>|<video>)", question))
    parts = [
        {"type": text[1:-1]} if text in ("<image>", "<video>") else {"type": "text", "text": text} for text in texts
    ]
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
    media = (
        {"images": [Image.open(folder / name).convert("RGB") for name in record["image"]]} if "image" in record else {}
    )
    # The real SmolVLM2's template leaves videos out, so its processor brings its own for them.
    template = {"chat_template": processor.chat_template} if processor.chat_template.endswith(_TEMPLATE) else {}
    if "video" in record:
        frames, metadata = transformers.video_utils.load_video(str(folder / record["video"][0]), backend="pyav")
        media = {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": True}

    def encode(turns, prompt):
        text = processor.apply_chat_template(turns, add_generation_prompt=prompt, **template)
        return processor(text=[text], **media, return_tensors="pt")

    return encode(turns, False), encode(turns[:1], True)["input_ids"].size(1)


def their_losses(model, processor, job, trailing=1):
    """Returns the loss of every target of the job's records, one record at a time. `trailing` tokens follow each."""
    losses = []
    for record in json.loads((job.parent / "train.json").read_text()):
        inputs, start = their_inputs(processor, record, job.parent)
        logits = model(**inputs).logits[0]
        labels = inputs["input_ids"][0, start : len(logits) - trailing]
        losses.append(F.cross_entropy(logits[start - 1 :][: len(labels)], labels, reduction="none"))
    return torch.cat(losses)


def our_ids(config):
    from mimotrain.pretrain.data.inputs import media_encoders, tokenizer_of
    from mimotrain.pretrain.data.loader import open_source

    tokenizer = tokenizer_of(config)
    corpus = open_source(config.data.train, config, tokenizer, media_encoders(config, tokenizer))
    return [corpus.sample(number).tokens[:-1].tolist() for number in range(len(corpus))]


def assert_gradients(grads, weights, theirs):
    """Pairs each of their parameters with ours by its values, so that no table of names is trusted."""
    pairs = []
    for key, parameter in theirs.named_parameters():
        parts = [[x] for x in (parameter, parameter.grad)]
        if ".experts." in key:  # A stack of experts, with gate and up one above the other.
            halves = 2 if "gate_up" in key else 1
            parts = [[half for expert in x for half in expert.chunk(halves)] for x in (parameter, parameter.grad)]
        pairs += [(key, *pair) for pair in zip(*parts, strict=True)]
    for key, values, grad in pairs:
        [name] = (name for name, ours in weights.items() if ours.shape == values.shape and ours.equal(values))
        torch.testing.assert_close(grads[name], grad, atol=1e-6, rtol=1e-3, msg=lambda text, key=key: key + text)
    assert len(grads) == len(pairs)
