"""Silences what megatron-core says on import about absent packages and experimental classes."""

import logging
import warnings


def silence_import_warnings() -> None:
    """Filters megatron-core's import warnings, and no others. Call it before megatron-core is first imported."""
    for message in (r".*(Transformer Engine|Apex).* not installed", "MimoModelConfig is experimental"):
        warnings.filterwarnings("ignore", message, module=r"megatron\.core")
    warnings.filterwarnings("ignore", "SequentialMLP is deprecated")  # It is the only kind without Transformer Engine.
    logging.getLogger("torch.utils.cpp_extension").addFilter(_is_not_about_cuda_home)


def _is_not_about_cuda_home(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No CUDA runtime is found")
