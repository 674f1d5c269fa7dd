"""Uses exports as their notes say, in any version of transformers: `python read_exports.py RESULT FOLDER...`."""

import importlib
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8))


def card_code(folder, place="."):
    """Returns the first block of an export's README.md, for an export at `place`."""
    code = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    return code.replace('folder = "."', f"folder = {place!r}")


def load(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def read(folder):
    """Returns the tensors that an export's processor and model give."""
    if (folder / "language").exists():
        found = read(folder / "language")
        for module in sorted(folder.glob("*/preprocessor_config.json")):
            found |= {f"{module.parent.name}.{key}": x for key, x in _read_encoder(module.parent).items()}
        return found
    if (folder / "processor_config.json").exists():
        code = card_code(folder, str(folder))
        if transformers.__version__.startswith("4."):  # As the card says.
            code = code.replace('backend="torchvision"', "use_fast=True")
        exec(code, card := {})
        model, processor = load(transformers.AutoModelForImageTextToText, folder), card["processor"]
        content = [{"type": "image", "image": PICTURE}, {"type": "text", "text": "What are 12 cafés?"}]
    else:
        model = load(transformers.AutoModelForCausalLM, folder)
        processor, content = transformers.AutoTokenizer.from_pretrained(folder), "What are 12 cafés?"
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    found = {key: inputs[key] for key in ("input_ids", "pixel_values") if key in inputs}
    found["plain_ids"] = getattr(processor, "tokenizer", processor)("A cat.", return_tensors="pt")["input_ids"]
    model.generate(**inputs, max_new_tokens=1)
    if model.config.model_type not in ("idefics3", "smolvlm"):
        return found | {"logits": model(**inputs).logits}
    # The export's notes name two faults of 4.57 that no file can mend. It has no Lanczos filter on torchvision, and its
    # patches fall just short of their positions' bounds. Without them, it must agree.
    found["roughly_equal_pixels"] = found.pop("pixel_values")
    inputs["pixel_values"].normal_(generator=torch.Generator().manual_seed(0))
    with mock.patch("torch.bucketize", lambda places, bounds, right: torch.searchsorted(bounds, places + 1e-4)):
        return found | {"logits": model(**inputs).logits}


def _read_encoder(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type == "whisper":
        kind = importlib.import_module("transformers.models.whisper.modeling_whisper").WhisperEncoder
        clip = np.random.default_rng(0).uniform(-1, 1, 2000)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        inputs = extractor(
            clip, sampling_rate=16_000, max_length=320 * config.max_source_positions, return_tensors="pt"
        )
    else:
        kind = transformers.AutoModel
        inputs = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=True)(PICTURE, return_tensors="pt")
    return {"features": load(kind, folder)(**inputs).last_hidden_state}


if __name__ == "__main__":
    results = {"version": transformers.__version__}
    for name in sys.argv[2:]:
        try:
            results[name] = read(Path(name))
        except Exception:  # The other exports are still of interest.
            results[name] = traceback.format_exc()
    torch.save(results, sys.argv[1])
