"""Finds out what a decoder allows, by running a few tokens through a twin of it that has random weights.

Trained weights could hide a leak behind a zero, or stay below a cap. The twin is the same in every layout, and is fp32.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import ModelError
from .anatomy import Decoder, undisturbed
from .attention import attend_by_sample
from .passes import Head, Passes
from .twin import LENGTHS, Trial, agrees, holds

_FAULT, _MARGIN = 1e-3, 100
"""A difference refuses a model if it is this large, and this many times the rounding. Gradients show fainter leaks."""


@dataclass(frozen=True)
class Findings:
    packs: bool
    head: Head
    blocks_apart: bool
    """Whether each block alone reads its weights, and works on copies of its arguments. FSDP needs both."""
    idle: frozenset[str]
    """The keys of the parameters outside the blocks that text does not reach, such as a tower's."""
    skips_weights: bool
    """Whether a pass may leave out some of the blocks' parameters, such as an expert's."""
    plain_embedding: bool
    """Whether an embedding is its token's row, times any `embed_scale`."""


def probe(
    twin: Decoder, published: Decoder, device: torch.device, recompute: Callable[[Decoder], None] | None = None
) -> Findings:
    """Raises if the model cannot be trained rightly, or not after `recompute` if that is given.

    `twin` is built without noise, and `published` with all that its config has.
    """
    with undisturbed(), torch.enable_grad():
        trial = _sound_trial(twin, published, device)
        passes = Passes(twin, one_call=True)
        idle, skips_weights = _unused_parameters(trial)
        head: Head = "chosen" if twin.head and holds(trial.matches, replace(passes, head="chosen")) else "all"
        if head == "chosen" and holds(_has_plain_head, trial):
            head = "fused"
        if packs := holds(_packs, trial):
            passes = replace(passes, packs=True)
        else:
            attend_by_sample(twin.model, on=False)
        blocks_apart = holds(_has_blocks_apart, trial, passes)
        if recompute:
            expected = trial.gradient(passes)
            recompute(twin)
            if not holds(lambda: agrees(trial.gradient(passes), expected)):
                raise ModelError(f"{twin.name} gets other gradients under recomputation. Remove it from parallel.")
        rows = twin.embedding.weight[trial.row.tokens] * getattr(twin.embedding, "embed_scale", 1)
        plain_embedding = agrees(twin.embedding(trial.row.tokens), rows)
    return Findings(packs, head, blocks_apart, idle, skips_weights, plain_embedding)


def is_noisy(twin: Decoder, device: torch.device) -> bool:
    """Tells whether two passes in training differ. A config may have a rate of dropout that its model never reads."""
    with undisturbed():
        trial = Trial.of(twin, device)
        return not trial.each_alone().equal(trial.expected)


def _sound_trial(twin: Decoder, published: Decoder, device: torch.device) -> Trial:
    """Rounding may send a token to another expert, so a fault must show on two sets of tokens."""
    try:
        trial = Trial.of(twin, device)
        published.materialize(lambda name, like: twin.model.get_parameter(twin.keys[name]).data)
        published.model.to(device).eval()
        if _fault(trial, published) and (fault := _fault(trial := trial.with_other_tokens(), published)):
            raise ModelError(f"{twin.name} cannot be trained here, because {fault}.")
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{twin.name} cannot be trained here, because it fails on text: {error!r:.300}") from error
    return trial


def _fault(trial: Trial, published: Decoder) -> str | None:
    model, passes = trial.twin.model, Passes(trial.twin, one_call=True)
    if not trial.expected.isfinite().all():
        return "its logits are not finite on random weights"
    versions = {key: each._version for key, each in model.state_dict(keep_vars=True).items()}
    model.eval()
    in_evaluation = trial.each_alone()
    model.train()
    in_training = trial.each_alone()
    for key, each in model.state_dict(keep_vars=True).items():
        if each._version != versions.get(key):
            return f"a forward pass changes its {key}, so that each rank would have another"
    if not (agrees(in_evaluation, trial.expected) and agrees(in_training, trial.expected)):
        return "it computes something else in training than in evaluation, even without dropout"
    if not agrees(Trial(published, trial.row).expected, trial.expected):
        return "its noise, whose draws would follow the layout, cannot be turned off without changing its logits"
    (ahead, others), tolerance = trial.leaks(passes), max(_FAULT, _MARGIN * trial.rounding(passes))
    if ahead or not agrees(trial.alone(trial.row.tokens[:3]), trial.expected[:3], tolerance):
        return "it is not causal: a token's logits depend on later tokens"
    if others or not trial.matches(passes, tolerance):
        return "the samples of a batch interact, so that the result would depend on the layout"
    return None


def _unused_parameters(trial: Trial) -> tuple[frozenset[str], bool]:
    twin, tokens = trial.twin, trial.row.tokens
    in_blocks = {each for each in twin.blocks.parameters() if each.requires_grad}
    used = in_blocks | _leaves(twin.model(input_ids=tokens[None, : LENGTHS[0]], use_cache=False).logits)
    # A single token cannot visit every expert.
    uses_all = holds(lambda: in_blocks <= _leaves(twin.model(input_ids=tokens[None, :1], use_cache=False).logits))
    return frozenset(key for key, each in twin.model.named_parameters() if each not in used), not uses_all


def _leaves(output: Tensor) -> set[Tensor]:
    """Returns the tensors that a backward pass from `output` would give a gradient."""
    waiting, seen = [output.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _has_plain_head(trial: Trial) -> bool:
    """Tells whether the logits are a product and nothing more, even where they are large enough to meet any cap."""
    head, planted = trial.twin.head, list[Tensor]()
    if type(head) is not nn.Linear or head.bias is not None:
        return False

    def plant(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        planted.append(1e6 * torch.randn(output.shape).to(output.device))
        return planted[0].clone()

    with head.register_forward_hook(plant):
        if not trial.alone(trial.row.tokens[: LENGTHS[0]]).equal(planted[0][0]):
            return False
    passes = Passes(trial.twin, head="fused", one_call=True)
    passes(trial.row._replace(chosen=torch.zeros_like(trial.row.chosen)))
    hidden, places = passes(trial.row)
    return agrees(hidden @ head.weight.T, trial.expected[places])


class _RowCounting(TorchFunctionMode):
    """Notices a model that numbers a row's tokens. What it makes of that may show only after thousands of them."""

    is_counted = False

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: tuple[object, ...] = (), kwargs: dict | None = None
    ) -> Tensor:
        result = func(*args, **kwargs or {})
        self.is_counted |= func is torch.arange and len(result) == sum(LENGTHS)
        return result


def _packs(trial: Trial) -> bool:
    attend_by_sample(trial.twin.model)
    passes, counting = Passes(trial.twin, packs=True), _RowCounting()
    with counting:
        matches = trial.matches(passes)
    return matches and not counting.is_counted and not any(trial.leaks(passes))


def _has_blocks_apart(trial: Trial, passes: Passes) -> bool:
    model, blocks = trial.twin.model, trial.twin.blocks
    alike = [each for each in model.modules() if isinstance(each, tuple(map(type, blocks)))]
    uses = [each for _, each in model.named_parameters(remove_duplicate=False)]
    owned = [each for block in blocks for each in block.parameters()]
    if not blocks or len(alike) != len(blocks) or sum(map(set(owned).__contains__, uses)) != len(set(owned)):
        return False
    expected = passes(trial.row)[0]
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(_as_under_fsdp(block))
        return agrees(passes(trial.row)[0], expected)


@contextlib.contextmanager
def _as_under_fsdp(block: nn.Module) -> Iterator[None]:
    """Makes a block's weights NaN outside its own call, and gives it copies of its lists and dicts."""
    values = {each: each.data for each in block.parameters()}

    def set_weights(whole: bool, *unused: object) -> None:
        for parameter, own in values.items():
            parameter.data = own if whole else own.new_full((), torch.nan).expand_as(own)

    def copied(value: object) -> object:
        return copy.copy(value) if isinstance(value, dict | list) else value

    def begin(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        assert args[0].is_floating_point()  # The hidden states, to which unused weights are attached.
        set_weights(True)
        return tuple(map(copied, args)), {key: copied(value) for key, value in kwargs.items()}

    set_weights(False)
    try:
        with (
            block.register_forward_pre_hook(begin, with_kwargs=True),
            block.register_forward_hook(functools.partial(set_weights, False)),
        ):
            yield
    finally:
        set_weights(True)
