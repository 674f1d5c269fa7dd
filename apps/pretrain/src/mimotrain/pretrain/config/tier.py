"""What a language model that is not native refuses, and the gate for its own code."""

from collections.abc import Mapping

from mimotrain.mimo_models import ModelSettings
from mimotrain.pgroups import ParallelSettings
from mimotrain.pretrain.config.errors import ConfigError
from mimotrain.pretrain.config.numerics import BitwiseSettings


def check_tier(
    model: ModelSettings, parallel: ParallelSettings, bitwise: BitwiseSettings, performance: Mapping[str, object]
) -> None:
    """Raises ValueError for a setting that needs the language model to be built of our own layers."""
    if not (why := model.language.family.whole_because):
        return
    sizes = {axis: getattr(parallel.language, axis) for axis in ("tp", "cp", "ep", "pp", "vpp")}
    use_dp = "Use dp, with parallel.data_parallel=torch_fsdp2 if the model does not fit"
    refused = [(size > 1, f"parallel.language.{axis} {size}", use_dp) for axis, size in sizes.items()]
    refused += [
        (parallel.data_parallel == "megatron_fsdp", "parallel.data_parallel megatron_fsdp", "Use torch_fsdp2"),
        (parallel.recompute_granularity == "selective", "parallel.recompute_granularity selective", "Use full"),
        ((bitwise.max_cp or 1) > 1, "bitwise.max_cp", "Remove it"),
        ((bitwise.max_tp or 1) > 1 and not model.encoders, "bitwise.max_tp", "Remove it"),
        *((bool(performance[key]), f"performance.{key}", "Remove it") for key in ("compile", "transformer_engine")),
    ]
    for applies, setting, way_out in refused:
        if applies:
            raise ValueError(f"{setting} does not work with {why}. {way_out}")


def check_remote_code(model: ModelSettings, trust_code: bool) -> None:
    """Raises if the language model has code of its own, unless the user trusts it. No key of a config can say so."""
    if model.remote_code and not trust_code:
        raise ConfigError(
            f"{model.language.from_pretrained} has code that is not run unasked: its auto_map names "
            f"{' and '.join(model.remote_code)}.\nIf you trust that code, add --trust-code."
        )
