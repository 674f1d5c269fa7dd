"""Packs samples into the one row of a micro-batch."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..modalities.media_encoder import MediaEncoder
from ..sample import Sample
from .decode import DecodedMedia


class ModalityInput(DecodedMedia):
    """One encoder's N items in a micro-batch, in the order of the row."""

    sample_ids: Tensor
    """[N], the sample that owns each item."""
    lengths: Tensor
    """[N], each item's number of placeholders."""
    positions: Tensor
    """[sum(lengths)], where in the row the features go. Token ids do not tell: a placeholder may be the pad token."""


class MicroBatch(TypedDict):
    """Samples packed into one row of T tokens, on the CPU. Tensors are int64 unless noted."""

    input_ids: Tensor
    """[1, T]"""
    position_ids: Tensor
    """[1, T], from 0 in each segment. Under M-RoPE, [3, 1, T]: time, row and column."""
    labels: Tensor
    """[1, T], the next token of the same sample, or the pad token where there is none."""
    loss_mask: Tensor
    """[1, T], float32: 1 where the label is a target."""
    cu_seqlens: Tensor
    """int32 bounds from 0 to T: a segment for each sample, then one for the padding if there is any."""
    sample_ids: Tensor
    modality_inputs: dict[str, ModalityInput]
    """By encoder name, for every encoder."""
    forks: NotRequired[Tensor]
    """Only for pairs, [samples, 2]: where in the row the shared inputs end, and where the rejected branch starts.

    That branch sees the shared inputs and itself, and its positions go on from them. For a record that the index
    found bad, both numbers are its segment's end."""
    columns: NotRequired[dict[str, Tensor | list[object]]]
    """Only under `keep_columns`, a value for each sample: float64 if the data has only numbers, or else a list."""


def collate(
    segments: Sequence[Sample],
    sample_ids: Sequence[int],
    encoders: Mapping[str, MediaEncoder],
    decoded: Mapping[str, DecodedMedia],
) -> MicroBatch:
    """Packs the samples of `sample_ids`, and any padding that follows them, with every encoder's `decoded` media."""
    bounds = list(accumulate(map(len, segments), initial=0))

    modality_inputs = {}
    for name in encoders:
        owners, positions = [], []
        for sample_id, sample, offset in zip(sample_ids, segments, bounds, strict=False):
            for item in sample.media_for(name):
                owners.append(sample_id)
                positions.append(torch.from_numpy(item.positions + offset))
        modality_inputs[name] = ModalityInput(
            **decoded[name],
            sample_ids=torch.tensor(owners, dtype=torch.int64),
            lengths=torch.tensor([len(each) for each in positions], dtype=torch.int64),
            positions=torch.cat(positions) if positions else torch.empty(0, dtype=torch.int64),
        )

    return MicroBatch(
        input_ids=_row([segment.tokens[:-1] for segment in segments], torch.int64),
        position_ids=_row([_positions(segment, encoders) for segment in segments], torch.int64),
        labels=_row([segment.tokens[1:] for segment in segments], torch.int64),
        loss_mask=_row([segment.targets for segment in segments], torch.float32),
        cu_seqlens=torch.tensor(bounds, dtype=torch.int32),
        sample_ids=torch.tensor(sample_ids, dtype=torch.int64),
        modality_inputs=modality_inputs,
    )


def forks_of(samples: Sequence[Sample]) -> Tensor:
    """Returns `MicroBatch.forks` for a row that starts with these samples."""
    forks = torch.tensor([sample.fork or (len(sample), len(sample)) for sample in samples], dtype=torch.int64)
    starts = torch.tensor(list(accumulate(map(len, samples), initial=0))[:-1], dtype=torch.int64)
    return forks.view(-1, 2) + starts[:, None]


def _positions(sample: Sample, encoders: Mapping[str, MediaEncoder]) -> NDArray[np.int64]:
    """Returns [T], or [3, T] under M-RoPE."""
    positions = _positions_in_line(sample, encoders)
    if sample.fork:  # No media follow the shared inputs, so each token between has taken one position.
        shared, second = sample.fork
        positions[..., second:] -= second - shared
    return positions


def _positions_in_line(sample: Sample, encoders: Mapping[str, MediaEncoder]) -> NDArray[np.int64]:
    if not any(encoder.mrope for encoder in encoders.values()):
        return np.arange(len(sample), dtype=np.int64)
    positions = np.tile(np.arange(len(sample), dtype=np.int64), (3, 1))
    for item in sample.media:
        encoder = encoders[item.encoder]
        if not encoder.mrope or (grid := encoder.layout_of(item.header).positions) is None:
            continue
        # A run of placeholders starts at the next position, and what follows it after its highest.
        for offset, length in item.runs:
            start = item.start + offset
            run, grid = np.split(np.asarray(grid), [length], axis=1)
            positions[:, start : start + length] = run + positions[0, start]
            positions[:, start + length :] += run.max() + 1 - length
    return positions


def _row(pieces: Sequence[NDArray], dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.concatenate(pieces, axis=-1)).to(dtype).unsqueeze(-2)
