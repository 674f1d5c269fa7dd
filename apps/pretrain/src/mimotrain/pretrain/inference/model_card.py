"""Writes an export's README.md, which tells what the weights and the processor cannot."""

import html
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from mimotrain.pretrain.config import Config
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.terminal import printable

# What Markdown acts on within a line, and what makes a link of a bare address. Within a word, `_` does nothing.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


class Contents(NamedTuple):
    """What decides how an export is loaded."""

    is_adapter: bool = False
    has_base: bool = False
    """Whether an adapter's base is a folder within the export."""
    is_chat: bool = True
    """Whether the model was trained with its chat template."""
    is_joined: bool = False
    has_processor: bool = False
    has_own_processor: bool = False
    """Whether the export carries its code. It then reads files as training did."""
    backend: str | None = None
    """What training resized with. No file can tell transformers, which takes torchvision wherever it is installed."""


def model_card(config: Config, progress: Progress, notes: Sequence[str], contents: Contents | None = None) -> str:
    """Returns the card's Markdown: how far the model was trained, how to use it, and how its media were prepared."""
    parts = [
        "---\nlibrary_name: transformers\ntags: [mimotrain]\n---\n",
        f"Trained with mimotrain for {progress.step:,} steps, on {progress.consumed_samples:,} samples of at most "
        f"{config.data.seq_length:,} tokens.\n",
        "".join(f"- {_inert(note)}\n" for note in notes),
    ]
    if contents:
        parts.append(_USE.format(code=_example(config, contents)))
    if contents and contents.has_own_processor:
        parts.append(_OWN_PROCESSOR)
    elif contents and contents.has_processor:
        parts.append(_BACKENDS)
    return "\n".join(parts)


def without_paths(note: str, sources: Collection[str]) -> str:
    """Returns the note with each of the `sources` that is a local path cut to its last name. Names on the hub stay."""
    for source in sorted(sources, key=len, reverse=True):
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not Path(source).exists()
        if "/" in source and Path(source).name and not is_hub_name:
            note = note.replace(source, Path(source).name)
    return note


def _inert(text: str) -> str:
    """Returns Markdown that shows `text` as it is. A note may hold the name of a folder, a class or a token."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)


def _example(config: Config, contents: Contents) -> str:
    """Returns code that loads the export and answers a question, with made-up media that the reader replaces."""
    modalities = {encoder.modality for encoder in config.model.encoders.values()}
    is_whole = contents.has_processor and not contents.is_joined
    model_class = "AutoModelForImageTextToText" if is_whole else "AutoModelForCausalLM"
    processor_class = "AutoProcessor" if contents.has_processor else "AutoTokenizer"
    needs_loader = contents.has_processor and not contents.has_own_processor
    imports = ["import numpy as np"] if "audio" in modalities or needs_loader else []
    if contents.is_adapter:
        imports.append("from peft import PeftModel" if contents.has_base else "from peft import PeftConfig, PeftModel")
    if "image" in modalities:
        imports.append("from PIL import Image, ImageOps" if needs_loader else "from PIL import Image")
    lines = [*imports, f"from transformers import {model_class}, {processor_class}", ""]
    if needs_loader:
        lines += ["", _LOAD_IMAGE, ""]
    lines.append('folder = "."  # This folder, or its name on the hub.')

    trust, weights, processor = ", trust_remote_code=True", "folder", "folder"
    if contents.has_base:
        weights = 'f"{folder}/base"'
        processor = "folder" if contents.is_joined else weights
    elif contents.is_adapter:
        weights = "PeftConfig.from_pretrained(folder).base_model_name_or_path"
    has_code = contents.is_joined or config.model.remote_code
    lines.append(f"model = {model_class}.from_pretrained({weights}{trust if has_code else ''})")
    if contents.is_adapter:
        lines.append("model = PeftModel.from_pretrained(model, folder)")
    backend = f', backend="{contents.backend}"' if contents.backend else ""
    options = trust if contents.has_own_processor or config.model.remote_code else backend
    lines += [f"processor = {processor_class}.from_pretrained({processor}{options})", ""]

    if not contents.is_chat:
        return "\n".join([*lines, 'inputs = processor("The", return_tensors="pt").to(model.device)', _ANSWER])
    media = {"image": 'load_image("picture.png")' if needs_loader else '"picture.png"', "audio": '"speech.wav"'}
    blanks = {"image": 'Image.new("RGB", (224, 224), "white")', "audio": "np.zeros(16_000, np.float32)"}
    parts = [f'    {{"type": "{kind}", "{kind}": {blanks[kind]}}},  # Or {media[kind]}' for kind in sorted(modalities)]
    text = '    {"type": "text", "text": "What is this?"},'
    lines += ["content = [", *parts, text, "]"] if parts else ['content = "Hello!"']
    return "\n".join([*lines, _QUESTION, _ANSWER])


_USE = """## Use

```python
{code}
```
"""
_QUESTION = """\
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
).to(model.device)"""
_ANSWER = """\
tokens = model.generate(**inputs, max_new_tokens=32)
print(processor.decode(tokens[0, inputs["input_ids"].size(1) :], skip_special_tokens=True))"""
_LOAD_IMAGE = """\
def load_image(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        values = np.where(values == image.info.get("transparency"), white, values)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
"""
_BACKENDS = """\
Training turned each image upright, scaled 16-bit and floating-point ones to 8 bits, and laid transparent ones on white,
as `load_image` does. PIL and torchvision resize a little differently, so the code names the backend of training.
transformers 4 ignores `backend`. There, `use_fast=False` chooses PIL, and `use_fast=True` torchvision.
"""
_OWN_PROCESSOR = """\
The processor reads files as training did, and needs transformers 5. An encoder of images also takes parts of the type
`video`: a file, or a list of frames with their `fps`. A batch is a list of conversations. Audio files need soundfile
and soxr, video files av, and most encoders of images torchvision.
"""
