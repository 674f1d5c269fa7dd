"""Tiny models stored by transformers, and their losses by its code alone."""

import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from mimotrain.data_collate import load_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "num_key_value_heads": 2, "vocab_size": 263, "bos_token_id": None, "eos_token_id": 256}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


def causal(kind, **more):
    torch.manual_seed(0)  # Or the weights would depend on the tests that ran before.
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **TEXT | more))


def their_logits(model):
    return model(torch.arange(5, 45)[None]).logits.detach()


def stored(model, folder, **options):
    """Saves a model with weights in which every bias and norm matters."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, **options)
    load_tokenizer("bytes").save_pretrained(folder)
    return model.eval()


def store_llava(folder, vision="clip", strategy="default", **more):
    """Saves a LLaVA with its processor."""
    config = transformers.LlavaConfig(
        vision_config=transformers.AutoConfig.for_model(f"{vision}_vision_model", **VISION | {"num_hidden_layers": 3}),
        text_config=transformers.Qwen3Config(**TEXT, head_dim=8),
        image_token_index=261,
        vision_feature_select_strategy=strategy,
        **more,
    )
    stored(transformers.LlavaForConditionalGeneration(config), folder)
    images = transformers.SiglipImageProcessorPil(size={"height": 8, "width": 8}, image_mean=0.3)
    tokenizer = load_tokenizer("bytes")
    options = {"vision_feature_select_strategy": strategy, "num_additional_image_tokens": int(vision == "clip")}
    processor = transformers.LlavaProcessor(images, tokenizer, 4, chat_template=tokenizer.chat_template, **options)
    processor.save_pretrained(folder)


def prompted(processor, record, media_root, answered=False):
    """Returns the model's inputs for a record's question, and with `answered` for its answer too."""
    question, answer = (turn["value"] for turn in record["conversations"])
    text = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    if answered:
        text += answer + processor.tokenizer.eos_token
    images = [Image.open(media_root / name) for name in record["image"]]
    return processor(text=text, images=images or None, return_tensors="pt")


def answer_losses(model, processor, record, media_root):
    """Returns the loss of each token of a record's answer, [targets]."""
    start = prompted(processor, record, media_root)["input_ids"].size(1)
    whole = prompted(processor, record, media_root, answered=True)
    return F.cross_entropy(model(**whole).logits[0, start - 1 : -1], whole["input_ids"][0, start:], reduction="none")
