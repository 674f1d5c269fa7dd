"""Joins the two tokenized conversations of a pair into one sample, which holds their prompt once."""

import numpy as np

from ..modalities.registry import MODALITIES
from ..sample import Sample
from ..settings import DataError


def join_pair(chosen: Sample, rejected: Sample, pad_id: int) -> Sample:
    """Returns the sample whose `branches` these are. Each fits `seq_length` already."""
    # A branch that was cut ends in a label that is no input. There is no place for it between the branches.
    targets = [np.append(each.targets[:-1], False) for each in (chosen, rejected)]
    first, second = chosen.tokens[:-1], rejected.tokens[:-1]
    is_cut = chosen.targets[-1] or rejected.targets[-1]
    if not all(each.any() for each in targets):
        raise DataError("one of its answers has no token within data.seq_length. Raise that.")
    if np.array_equal(first, second):
        where = " within data.seq_length. Raise that" if is_cut else ", as the chat template and tokenizer write them"
        raise DataError(f"its chosen and rejected answers are equal{where}.")
    # The prompt's last tokens may merge with an answer's first, and so differ.
    length = min(int(each.argmax()) for each in targets) + 1
    differing = np.flatnonzero(first[:length] != second[:length])
    shared = int(differing[0] if len(differing) else length) - 1
    if shared < 0:
        raise DataError("the chat template writes no prompt before its answers. Set data.chat_template to another.")
    for item in (*chosen.media, *rejected.media):
        if item.positions[-1] >= shared:
            raise DataError(
                f"it has {MODALITIES[item.modality].noun} within an answer or right before it, but a pair's media must "
                "be in its prompt, with a token after them. If data.chat_template is `plain`, which writes no such "
                "token, set it to another."
            )
    return Sample(
        np.concatenate([first, second[shared:], [pad_id]], dtype=np.int32),
        np.concatenate([targets[0], targets[1][shared:]]),
        chosen.media,
        fork=(shared, len(first)),
    )
