"""Our names for parameters and sizes as the keys of transformers' checkpoints, models and configs."""

import re
from collections.abc import Collection

SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
}

_ATTENTION = {r"attention\.(q|k)(?:uery|ey)_norm": r"self_attn.\1_norm", r"attention\.(q|k|v)\w+": r"self_attn.\1_proj"}
_ENCODER = {**_ATTENTION, r"attention\.output": "self_attn.out_proj"}
_VISION = {
    "^layers": "encoder.layers",
    "^patch_embedding": "embeddings.patch_embedding",
    "^position_embedding": "embeddings.position_embedding.weight",
    "^class_token": "embeddings.class_embedding",
    "^input_norm": "pre_layrnorm",
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
    r"mlp\.up": "mlp.fc1",
    r"mlp\.down": "mlp.fc2",
}
_RENAMES = {
    "language": {
        "^embedding": "embed_tokens",
        "^final_norm": "norm",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        **_ATTENTION,
        r"attention\.output": "self_attn.o_proj",
        r"mlp\.(gate|up|down)": r"mlp.\1_proj",
        r"mlp\.router": "mlp.gate",
    },
    "image": _ENCODER | _VISION,
    "audio": {
        "^sinusoids": "embed_positions.weight",
        "^final_norm": "layer_norm",
        "attention_norm": "self_attn_layer_norm",
        "mlp_norm": "final_layer_norm",
        **_ENCODER,
        r"mlp\.up": "fc1",
        r"mlp\.down": "fc2",
    },
}
# A module's keys have another prefix in each class that holds it, and from one version of transformers to the next.
_FIRST_KEY = {"language": "embed_tokens.weight", "image": "embeddings.patch_embedding.weight", "audio": "conv1.weight"}
_OUTSIDE = {"output.": "lm_head.", "projector.up.": "projector.linear_1.", "projector.down.": "projector.linear_2."}


class Keys:
    """Finds one module's parameters among `keys`. `kind` is "language" or a modality."""

    def __init__(self, kind: str, keys: Collection[str]) -> None:
        self._kind, self._keys = kind, keys
        self._prefix = (self._ending(_FIRST_KEY[kind]) or "").removesuffix(_FIRST_KEY[kind])

    def of(self, logical: str) -> str | None:
        name = logical.partition(".")[2]
        for ours, theirs in _OUTSIDE.items():
            if name.startswith(ours):
                return self._ending(name.replace(ours, theirs))
        for pattern, replacement in _RENAMES[self._kind].items():
            name = re.sub(pattern, replacement, name)
        return self._prefix + name if self._prefix + name in self._keys else None

    def _ending(self, suffix: str) -> str | None:
        return next((key for key in self._keys if key.endswith(suffix)), None)
