"""Lines a teacher's output layer up with a student's, whose table may have another size and other slices."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from ..layers.divergence import Teaching

if TYPE_CHECKING:
    from .language import LanguageModel


@torch.no_grad()
def taught_by(student: "LanguageModel", teacher: "LanguageModel") -> Teaching:
    """Returns what a last stage needs of its teacher's, as yet without hidden states. All its ranks must call this.

    The teacher's rows are copied only if they do not lie on this rank as they are needed.
    """
    tp, own = student.pg_collection.tp, teacher.tied_weight()
    table = (teacher.output_layer.weight if own is None else own).detach()
    if isinstance(table, DTensor):  # An FSDP has split it.
        table = table.full_tensor()
    size = student.vocab_size // tp.size()
    if teacher.output_rows or not (len(table) == size or (tp.size() == 1 and len(table) > size)):
        whole = table.new_empty(teacher.vocab_size, table.size(1))
        dist.all_gather(list(whole.chunk(tp.size())), table, group=tp)
        if teacher.output_rows:
            teacher.output_rows.write_into(whole)
        table = whole[tp.rank() * size :][:size]
        table = F.pad(table, (0, 0, 0, size - len(table)))
    return Teaching(table[:0], table[:size], min(student.real_vocab_size, teacher.real_vocab_size))
