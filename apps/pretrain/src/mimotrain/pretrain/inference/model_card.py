"""Writes an export's README.md, which tells its user what the weights and the processor cannot."""

from collections.abc import Sequence

from mimotrain.pretrain.config import Config
from mimotrain.pretrain.records import Progress

_MEDIA = {
    "image": """## Images

Training turned each image upright, scaled 16-bit and floating-point ones to 8 bits, and laid transparent ones on white.
The processor does not do all of that: it shows transparent pixels as black, for one. Give it this function's result.

```python
import numpy as np
from PIL import Image, ImageOps


def load_image(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        values = np.where(values == image.info.get("transparency"), white, values)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
```
""",
    "audio": """## Audio

Training averaged each clip's channels, and resampled it with soxr to the processor's `sampling_rate`.

```python
import numpy as np
import soundfile
import soxr


def load_audio(path, sampling_rate):
    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    clip, size = channels.mean(axis=1), -(-len(channels) * sampling_rate // rate)
    if rate == sampling_rate:
        return clip
    return soxr.resample(np.pad(clip, (0, rate // sampling_rate + 1)), rate, sampling_rate)[:size]
```
""",
}


def model_card(config: Config, progress: Progress, notes: Sequence[str]) -> str:
    """Returns the card's Markdown: how far the model was trained, how to load it, and how its media were prepared."""
    modalities = {encoder.modality for encoder in config.model.encoders.values()}
    parts = [
        "---\nlibrary_name: transformers\ntags: [mimotrain]\n---\n",
        f"Trained with mimotrain for {progress.step:,} steps, on {progress.consumed_samples:,} samples of at most "
        f"{config.data.seq_length:,} tokens.\n",
        "".join(f"- {note}\n" for note in notes),
    ]
    return "\n".join([*parts, *(text for modality, text in _MEDIA.items() if modality in modalities)])
