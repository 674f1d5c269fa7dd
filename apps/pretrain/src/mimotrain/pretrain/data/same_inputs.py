"""Checks that a teacher can be given the student's rows: the same tokens, and the same tensors of each item."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import MediaEncoder, MediaSize
from mimotrain.pretrain.config import ConfigError

_SIDES = ((40, 64), (517, 389), (4000, 6000))
"""Heights and widths. The last is above any processor's limit, and is only laid out."""
_SECONDS = (0.3, 31)
_FRAMES = 8


def check_same_tokens(student: PreTrainedTokenizerFast, teacher: PreTrainedTokenizerFast) -> None:
    """Raises unless each id means the same to both. Either may have further added tokens, such as those of media."""
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    our_tokens, their_tokens = ({index: token for token, index in each.items()} for each in (ours, theirs))
    added = {*student.get_added_vocab().values(), *teacher.get_added_vocab().values()}
    for index in sorted(our_tokens.keys() | their_tokens.keys()):
        own, other = our_tokens.get(index), their_tokens.get(index)
        if own != other and not (index in added and None in (own, other)):
            raise ConfigError(
                f"it has another tokenizer than the student. The id {index:,} is {_spelt(other)} to it, and "
                f"{_spelt(own)} to the student; they have {len(theirs):,} and {len(ours):,} tokens. Both models are "
                "given the same ids, so choose one with the student's tokenizer."
            )


def _spelt(token: str | None) -> str:
    return "no token" if token is None else repr(token)


def check_same_media(student: Mapping[str, MediaEncoder], teacher: Mapping[str, MediaEncoder]) -> None:
    """Raises unless both have the same placeholders, positions and tensors for some items of noise."""
    for name, ours in student.items():
        own, theirs = ([each for each in side if side[each].modality == ours.modality] for side in (student, teacher))
        misplaced = "has another modality, or another place among the encoders"
        if problem := misplaced if own != theirs else next(_differences(ours, teacher[name]), None):
            raise ConfigError(
                f"its encoder {name} {problem}. Both models are given the same items and placeholders, so choose one "
                "whose encoder has the student's processor, image or window size, patches and pooling."
            )


def _differences(ours: MediaEncoder, theirs: MediaEncoder) -> Iterator[str]:
    if ours.sampling_rate != theirs.sampling_rate:
        yield f"takes {theirs.sampling_rate} samples a second, and the student's {ours.sampling_rate}"
    if ours.mrope != theirs.mrope:
        yield f"{'needs' if theirs.mrope else 'takes no'} M-RoPE positions, unlike the student's"
    for what, size in _sizes(ours):
        assert ours.layout and theirs.layout
        try:
            own = ours.layout(size)
        except ValueError:  # The student never gets such an item.
            continue
        other = theirs.layout(size)
        if own.count != other.count:
            yield f"gives {other.count:,} tokens for {what}, and the student's {own.count:,}"
        if (own.text, list(own.frames)) != (other.text, list(other.frames)):
            yield f"lays out {what} otherwise than the student's"
        if (size.height, size.width) != _SIDES[-1]:
            item = _noise(size, len(own.frames))
            first, second = ours.prepare(item), theirs.prepare(item)
            if first.keys() != second.keys() or not all(torch.equal(first[key], second[key]) for key in first):
                yield f"prepares {what} otherwise than the student's"


def _sizes(encoder: MediaEncoder) -> Iterator[tuple[str, MediaSize]]:
    if rate := encoder.sampling_rate:
        yield from ((f"a clip of {seconds} s", MediaSize(samples=round(seconds * rate))) for seconds in _SECONDS)
        return
    yield from ((f"an image of {width} x {height}", MediaSize(height=height, width=width)) for height, width in _SIDES)
    height, width = _SIDES[0]
    yield f"a video of {_FRAMES} frames", MediaSize(height=height, width=width, frames=_FRAMES, fps=2)


def _noise(size: MediaSize, frames: int) -> object:
    draws = np.random.default_rng(0)
    if size.samples:
        return draws.uniform(-0.5, 0.5, size.samples).astype(np.float32)
    image = Image.fromarray(draws.integers(0, 256, (size.height, size.width, 3), dtype=np.uint8))
    return [image] * frames if size.frames else image
