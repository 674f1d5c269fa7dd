"""Any causal language model of transformers', whole and with its own logits, behind encoders."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel

from .configuration import JoinedConfig
from .modeling import JoinedForCausalLM, _pop_media, _positions, _shared_parameters
from .placeholders import features_in_place


class JoinedDecoderConfig(JoinedConfig):
    """`blocks` is the path of the decoder's list of blocks.

    transformers remembers one model class for each config class, so this model cannot share `JoinedConfig`.
    """

    def __init__(self, blocks: str, **kwargs: Any) -> None:
        self.blocks = blocks
        super().__init__(**kwargs)


class JoinedDecoderForCausalLM(PreTrainedModel, GenerationMixin):
    """Takes what `JoinedProcessor` gives. The decoder's parts are its own, so its weights keep their keys."""

    config_class = JoinedDecoderConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    encode = JoinedForCausalLM.encode

    def __init__(self, config: JoinedDecoderConfig) -> None:
        super().__init__(config)
        decoder = AutoModelForCausalLM.from_config(config.text_config, trust_remote_code=False)
        self.__dict__.update({key: vars(decoder)[key] for key in ("_modules", "_parameters", "_buffers")})
        self.__dict__.update(decoder=decoder, base_model_prefix=decoder.base_model_prefix)
        self._keep_in_fp32_modules_strict = decoder._keep_in_fp32_modules_strict
        self.encoders: Any = config.build_encoders()
        tied = decoder.all_tied_weights_keys | _shared_parameters(self.encoders)
        self._tied_weights_keys = tied
        self.post_init()
        self.all_tied_weights_keys.update(tied)  # transformers ties nothing unless the embeddings are tied.

    @property
    def _decoder(self) -> Any:
        decoder = vars(self)["decoder"]
        decoder.training, decoder.generation_config = self.training, self.generation_config
        return decoder

    def get_input_embeddings(self) -> torch.nn.Module:
        return vars(self)["decoder"].get_input_embeddings()

    def get_output_embeddings(self) -> torch.nn.Module:
        return vars(self)["decoder"].get_output_embeddings()

    def _with_media(self, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Takes `media_ids` and the encoders' tensors out of a call's arguments."""
        media_ids = arguments.pop("media_ids", None)
        media = _pop_media(arguments, media_ids)
        if media_ids is None:
            return contextlib.nullcontext()
        blocks: Any = self.get_submodule(self.config.blocks)
        return features_in_place(self.get_input_embeddings(), blocks, media_ids > 0, self.encode(media_ids, media))

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """Is the decoder's own, with the further arguments of `JoinedForCausalLM.forward`."""
        is_padded_left = attention_mask is not None and attention_mask.ndim == 2 and not attention_mask[:, 0].all()
        if is_padded_left and "position_ids" in inspect.signature(self._decoder.forward).parameters:
            kwargs.setdefault("position_ids", _positions(input_ids, attention_mask, None))
        with self._with_media(kwargs):
            return self._decoder(input_ids=input_ids, attention_mask=attention_mask, **kwargs)

    @torch.no_grad()
    def generate(self, *args: object, **kwargs: Any) -> Any:
        """Encodes the media once, and then generates as the decoder does."""
        with self._with_media(kwargs):
            return self._decoder.generate(*args, **kwargs)
