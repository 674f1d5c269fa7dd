"""A causal language model of transformers', in which encoders' features take the place of some tokens."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration import JoinedConfig

_CACHE = "cache" if "cache" in inspect.signature(CausalLMOutputWithPast).parameters else "past_key_values"
"""transformers renamed it within version 5."""


class JoinedForCausalLM(PreTrainedModel, GenerationMixin):
    """Takes what `JoinedProcessor` gives."""

    config_class = JoinedConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: JoinedConfig) -> None:
        super().__init__(config)
        text = config.text_config
        self.model = AutoModel.from_config(text)
        self.lm_head = torch.nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.encoders: Any = config.build_encoders()
        for index, layer in enumerate(self.model.layers):
            layer.register_forward_pre_hook(_take_media_rotation, with_kwargs=True)
            layer.register_forward_hook(partial(_add_deepstack_level, index), with_kwargs=True)
        shared = _shared_parameters(self.encoders)
        tied = {"lm_head.weight": "model.embed_tokens.weight"} if config.tie_word_embeddings else {}
        self._tied_weights_keys = tied | shared
        self.post_init()
        self.all_tied_weights_keys.update(shared)  # transformers ties nothing unless the embeddings are tied.

    def encode(self, media_ids: Tensor, media: dict[str, Tensor]) -> Tensor:
        """Returns [batch, tokens, levels, hidden]: each placeholder's embedding, then its deepstack levels."""
        device, dtype, hidden = self.device, self.dtype, self.get_input_embeddings().weight.size(1)
        features = torch.zeros(*media_ids.shape, 1, hidden, dtype=dtype, device=device)
        for number, (described, encoder) in enumerate(zip(self.config.encoders, self.encoders, strict=True), start=1):
            prefix, places = f"{described['name']}.", (media_ids == number).to(device)
            inputs = {
                key.removeprefix(prefix): x.to(device, dtype if x.is_floating_point() else x.dtype)
                for key, x in media.items()
                if key.startswith(prefix)
            }
            lengths = inputs.pop("_lengths").tolist() if inputs else []
            if sum(lengths) != (count := int(places.sum())):
                raise ValueError(
                    f"media_ids has {count} placeholders of the encoder {described['name']}, but its inputs fill "
                    f"{sum(lengths)}. Pass all that the processor gives, uncut."
                )
            if lengths:
                rows = encoder["projector"](encoder["tower"](inputs, lengths)).unflatten(1, (-1, hidden))
                features = F.pad(features, (0, 0, 0, max(0, rows.size(1) - features.size(2))))
                features[places, : rows.size(1)] = rows.to(dtype)
        return features

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        media_ids: Tensor | None = None,
        position_shifts: Tensor | None = None,
        features: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple[object, ...]:
        """Is like any causal language model's. The encoders' tensors are among `kwargs`, as `NAME.KEY`.

        `media_ids`, [batch, tokens], is 0 for text, and otherwise counts the placeholder's encoder from 1. Under
        M-RoPE, `position_shifts`, [batch, tokens, 3], is added to the positions. Both may end before the tokens do.
        `features` is the result of `encode`, in place of the encoders' tensors.
        """
        media, as_tuple = _pop_media(kwargs, media_ids), kwargs.pop("return_dict", None) is False
        cache = past_key_values if cache is None else cache
        embedded = self.model.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        tokens, for_layers = embedded.size(1), dict[str, object]()
        if media_ids is not None:
            features = self.encode(media_ids, media) if features is None else features
            media_ids, features = (_extended(x.to(embedded.device), tokens) for x in (media_ids, features))
            embedded = torch.where(media_ids[..., None] > 0, features[:, :, 0], embedded)
            if features.size(2) > 1:
                for_layers["deepstack_levels"] = features[:, :, 1:]
        position_ids = _positions(embedded, attention_mask, cache) if position_ids is None else position_ids
        shifts = getattr(cache, "last_position_shift", None) if position_shifts is None else position_shifts
        if shifts is not None:
            shifts = _extended(shifts.to(embedded.device), tokens, repeat_last=True)
            for_layers["media_rotation"] = self._rotation(embedded, position_ids[..., None] + shifts)

        if media_ids is not None and self.config.bidirectional:
            attention_mask = self._seeing_ahead(media_ids, embedded, attention_mask, cache)
        arguments = {"attention_mask": attention_mask, "position_ids": position_ids, _CACHE: cache}
        outputs = dict(self.model(inputs_embeds=embedded, **arguments, **for_layers, **kwargs))
        if shifts is not None and _CACHE in outputs:
            outputs[_CACHE].last_position_shift = shifts[:, -1:]
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(outputs["last_hidden_state"][:, kept]), None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.size(-1), **kwargs)
        others = {key: outputs.get(key) for key in (_CACHE, "hidden_states", "attentions")}
        result = CausalLMOutputWithPast(loss=loss, logits=logits, **others)
        return result.to_tuple() if as_tuple else result

    def _seeing_ahead(self, media_ids: Tensor, embedded: Tensor, attention_mask: Any, cache: Any) -> Any:
        """Returns masks under which the placeholders of the `bidirectional` encoders see the rest of their run."""
        names = [each["name"] for each in self.config.encoders]
        chosen = torch.isin(media_ids, media_ids.new_tensor([names.index(n) + 1 for n in self.config.bidirectional]))
        if not chosen.any():
            return attention_mask
        # A number for each run, and 0 for the tokens in the cache and for any slots after these.
        runs = F.pad(((~chosen).cumsum(1) + 1) * chosen, (0 if cache is None else int(cache.get_seq_length()), 1))

        def is_ahead(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            own = runs[sample, query]
            return (own > 0) & (key > query) & (own == runs[sample, key.clamp(max=runs.size(1) - 1)])

        return create_masks_for_generate(self.model.config, embedded, attention_mask, cache, or_mask_function=is_ahead)

    def _rotation(self, embedded: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """Returns M-RoPE's cosines and sines for `positions`, [batch, tokens, 3]."""
        axes = torch.tensor(self.config.mrope_axes * 2, device=embedded.device)
        by_axis = zip(*(self.model.rotary_emb(embedded, each) for each in positions.unbind(-1)), strict=True)
        return tuple(time.where(axes == 0, row.where(axes == 1, column)) for time, row, column in by_axis)

    @torch.no_grad()
    def generate(self, *args: object, **kwargs: Any) -> Any:
        """Encodes the media once, and then generates as any model does."""
        media = _pop_media(kwargs, kwargs.get("media_ids"))
        if "media_ids" in kwargs:
            kwargs["features"] = self.encode(kwargs["media_ids"], media)
        return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: object, **kwargs: Any) -> dict[str, Any]:
        """Cuts what the processor gave for each token of the prompt to the tokens that the cache lacks."""
        inputs = super().prepare_inputs_for_generation(input_ids, *args, **kwargs)
        new = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
        mask = kwargs.get("attention_mask")
        end = max(input_ids.size(1), new.size(1)) if mask is None else mask.size(-1)
        start = end - new.size(1)
        for key in ("media_ids", "features"):
            if key in inputs:
                inputs[key] = inputs[key][:, start:end]
        if (shifts := inputs.get("position_shifts")) is not None:
            inputs["position_shifts"] = shifts[:, min(start, shifts.size(1) - 1) : end]
        return inputs


def _pop_media(arguments: dict[str, Any], media_ids: Tensor | None) -> dict[str, Tensor]:
    media = {key: arguments.pop(key) for key in list(arguments) if "." in key}
    if media and media_ids is None:
        raise ValueError("the encoders' inputs came without media_ids. Pass all that the processor gives.")
    return media


def _extended(values: Tensor, tokens: int, repeat_last: bool = False) -> Tensor:
    """Returns [batch, tokens, ...], completed by zeros or by the last token's values."""
    if values.size(1) > tokens:
        raise ValueError(f"the processor's tensors are for {values.size(1)} tokens, but the model got {tokens}.")
    last = values[:, -1:] if repeat_last else values.new_zeros(len(values), 1, *values.shape[2:])
    return torch.cat([values, last.expand(-1, tokens - values.size(1), *values.shape[2:])], dim=1)


def _positions(embedded: Tensor, attention_mask: Tensor | None, cache: Any) -> Tensor:
    """Counts each sample's tokens from 0, as training does, on whichever side its padding is."""
    tokens = embedded.size(1)
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
        return (attention_mask.long().cumsum(1) - 1).clamp(min=0)[:, -tokens:]
    return torch.arange(tokens, device=embedded.device)[None] + (0 if cache is None else cache.get_seq_length())


# transformers' models pass further keyword arguments on to their layers, so these hooks need no state.
def _take_media_rotation(layer: torch.nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, object] | None:
    return (args, kwargs | {"position_embeddings": kwargs["media_rotation"]}) if "media_rotation" in kwargs else None


def _add_deepstack_level(
    index: int, layer: torch.nn.Module, args: object, kwargs: dict[str, Any], hidden: Tensor
) -> Tensor:
    levels = kwargs.get("deepstack_levels")
    return hidden + levels[:, :, index].to(hidden.device) if levels is not None and index < levels.size(2) else hidden


def _shared_parameters(encoders: torch.nn.Module) -> dict[str, str]:
    """Returns the first name of each parameter that has several, by the others."""
    first = {id(parameter): name for name, parameter in encoders.named_parameters("encoders")}
    every = encoders.named_parameters("encoders", remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in every if first[id(parameter)] != name}
