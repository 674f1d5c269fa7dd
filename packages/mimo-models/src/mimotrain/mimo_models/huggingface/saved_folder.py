"""Touches up a folder that transformers has saved, so that every reader gets the model that was trained."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

_AS_TRAINED = '''"""The tokenizer exactly as tokenizer.json has it."""

from transformers import PreTrainedTokenizerFast


class TokenizerAsTrained(PreTrainedTokenizerFast):
    pass
'''


def add_legacy_rope_keys(folder: Path) -> None:
    """Repeats `rope_parameters` under the keys of transformers 4, which would otherwise take its defaults."""

    def add(config: dict[str, Any]) -> None:
        for part in [config.get("text_config") or config]:
            if scaling := dict(part.get("rope_parameters") or {}):
                part["rope_theta"] = scaling.pop("rope_theta")
                # transformers 5 reads this key too, and then takes it for all of the parameters.
                part |= {} if scaling == {"rope_type": "default"} else {"rope_scaling": part["rope_parameters"]}

    _edit(folder / "config.json", add)


def pin_tokenizer(folder: Path, tokenizer: Any) -> None:
    """Makes `AutoTokenizer` give the ids of `tokenizer`, in transformers 4 as in 5."""
    import transformers

    def for_version_4(config: dict[str, Any]) -> None:
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")

    def as_trained(config: dict[str, Any]) -> None:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["auto_map"] = {"AutoTokenizer": [None, "tokenization_as_trained.TokenizerAsTrained"]}

    _edit(folder / "tokenizer_config.json", for_version_4)
    if _rules(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)) != _rules(tokenizer):
        # For some model types, transformers puts its own rules in place of the file's, unless there is an `auto_map`.
        # It then takes `tokenizer_class`. The code is only for those who load with trust_remote_code=True.
        _edit(folder / "tokenizer_config.json", as_trained)
        (folder / "tokenization_as_trained.py").write_text(_AS_TRAINED)


def follow_umask(folder: Path) -> None:
    """Gives the weights the permissions of any new file. safetensors makes them private."""
    for path in folder.rglob("*.safetensors"):
        path.chmod(path.parent.stat().st_mode & 0o666)


def _rules(tokenizer: Any) -> list[Any]:
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    return [state["normalizer"], state["pre_tokenizer"], state["model"]["type"], tokenizer.get_vocab()]


def _edit(path: Path, change: Callable[[dict[str, Any]], None]) -> None:
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content, indent=2) + "\n")
