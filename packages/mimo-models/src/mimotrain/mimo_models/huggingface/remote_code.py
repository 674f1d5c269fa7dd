"""The code that a model brings along, if transformers has no class for it. Nothing here runs it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

AUTO_CLASSES = ("AutoConfig", "AutoModelForCausalLM")


def remote_classes(config: Mapping[str, Any]) -> list[str]:
    """Returns the classes that a config.json's `auto_map` names for a causal language model that transformers lacks."""
    named = config.get("auto_map")
    if not (isinstance(named, dict) and "AutoModelForCausalLM" in named):
        return []
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return []
    return [str(named[key]) for key in AUTO_CLASSES if key in named]


def code_files(config: Mapping[str, Any], find: Callable[[str], Path | None]) -> list[Path]:
    """Returns the files of those classes, and all that they import, as far as `find` has them by their names."""
    modules, found = [name.rpartition(".")[0] for name in remote_classes(config)], dict[str, Path]()
    while modules:
        from transformers.dynamic_module_utils import get_relative_imports

        if (module := modules.pop()).isidentifier() and module not in found and (path := find(f"{module}.py")):
            found[module] = path
            modules += get_relative_imports(path)
    return sorted(found.values())
