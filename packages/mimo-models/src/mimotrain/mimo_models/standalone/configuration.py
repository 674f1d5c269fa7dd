"""The config of a language model that is joined to encoders."""

from typing import Any, ClassVar

import torch
from transformers import AutoConfig, PreTrainedConfig

from .carried import build


class JoinedConfig(PreTrainedConfig):
    """Each of `encoders` has a `name`, and describes a `tower` and a `projector`.

    Under M-RoPE, `mrope_axes` says what each rotary frequency follows: 0 for time, 1 for the row and 2 for the column.
    The placeholders of the encoders named in `bidirectional` see all of their unbroken run.
    """

    model_type = "joined"
    sub_configs: ClassVar = {"text_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any],
        encoders: list[dict[str, Any]],
        mrope_axes: list[int] | None = None,
        bidirectional: list[str] | None = None,
        **kwargs: object,
    ) -> None:
        self.text_config = AutoConfig.for_model(**text_config) if isinstance(text_config, dict) else text_config
        self.encoders, self.mrope_axes, self.bidirectional = encoders, mrope_axes, bidirectional or []
        super().__init__(**kwargs)

    def build_encoders(self) -> torch.nn.ModuleList:
        """This is the config's task, because transformers tells two exports' classes apart by their configs' files."""
        encoders = torch.nn.ModuleList()
        for each in self.encoders:  # A tower may hold its projector.
            projector = build(each["projector"]) if "projector" in each else torch.nn.Identity()
            encoders.append(torch.nn.ModuleDict({"tower": build(each["tower"]), "projector": projector}))
        return encoders
