"""Touches up a folder that transformers has saved, so that every reader gets the model that was trained."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ..errors import ModelError
from .files import base_of, find_file

_AS_TRAINED = '''"""The tokenizer exactly as tokenizer.json has it."""

from transformers import PreTrainedTokenizerFast


class TokenizerAsTrained(PreTrainedTokenizerFast):
    pass
'''


def use_published_keys(folder: Path) -> None:
    """Gives config.json the keys of the published models. Without them, transformers 4 would take its defaults."""
    with _editing(folder / "config.json") as config:
        text = config.get("text_config") or config
        if "num_local_experts" in text and text["model_type"] != "mixtral":
            text["num_experts"] = text.pop("num_local_experts")
        rope = text.get("rope_parameters") or {}
        if "sliding_attention" in rope:
            rope, text["rope_local_base_freq"] = rope["full_attention"], rope["sliding_attention"]["rope_theta"]
        if scaling := dict(rope):
            text["rope_theta"] = scaling.pop("rope_theta")
            if scaling != {"rope_type": "default"}:
                # transformers 5 reads this key too, and then takes it for all of the parameters.
                text["rope_scaling"] = rope


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def add_to_config(folder: Path, **values: object) -> None:
    with _editing(folder / "config.json") as config:
        config |= values


def add_to_text_config(folder: Path, **values: object) -> None:
    with _editing(folder / "config.json") as config:
        (config.get("text_config") or config).update(values)


def add_to_processor(folder: Path, **values: object) -> None:
    with _editing(folder / "processor_config.json") as config:
        config |= values


def set_generation_defaults(
    folder: Path, stop_ids: Collection[int], source: str | None, tokenizer: PreTrainedTokenizerFast
) -> None:
    """Ends generation at `stop_ids`, and keeps the sampling settings of the pretrained model `source`."""
    try:
        found = find_file(base_of(source), "generation_config.json") if source else None
    except ModelError:  # The source has moved, which must not stop an export.
        found = None
    with _editing(folder / "generation_config.json") as ours:
        stops = set(stop_ids)
        if found:
            theirs = json.loads(found.read_bytes())
            ends = theirs.get("eos_token_id")
            # Its end tokens count too, if the vocabulary is still its own.
            stops |= tokenizer.added_tokens_decoder.keys() & (ends if isinstance(ends, list) else [ends])
            ours.pop("_from_model_config", None)  # With it, transformers would prefer config.json.
            ours |= {key: x for key, x in theirs.items() if not key.endswith(("_token_id", "_version", "_config"))}
        ours["eos_token_id"] = sorted(stops)


def pin_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerFast) -> None:
    """Makes `AutoTokenizer` give the ids of `tokenizer`, in transformers 4 as in 5."""
    with _editing(folder / "tokenizer_config.json") as config:
        config.pop("auto_map", None)  # It names the source's code, which training did not run.
        # transformers 4 lacks this class. Those for sentencepiece's vocabularies would ask for its file, and add BOS.
        from_sentencepiece = getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False)
        if config.get("tokenizer_class") == "TokenizersBackend" or from_sentencepiece:
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        # It would also give token_type_ids, which `generate` refuses.
        config |= {"model_input_names": tokenizer.model_input_names, "padding_side": tokenizer.padding_side}
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        # Only so does transformers 4 give a tokenizer attributes such as `image_token`, which processors read.
        usual = PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
        if named := {key: config[key] for key in tokenizer.special_tokens_map if key in config and key not in usual}:
            config["extra_special_tokens"] = named
    if _rules(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)) != _rules(tokenizer):
        # For some model types, transformers puts its own rules in place of the file's, unless there is an `auto_map`.
        # It then takes `tokenizer_class`. The code is only for those who load with trust_remote_code=True.
        with _editing(folder / "tokenizer_config.json") as config:
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            config["auto_map"] = {"AutoTokenizer": [None, "tokenization_as_trained.TokenizerAsTrained"]}
        (folder / "tokenization_as_trained.py").write_text(_AS_TRAINED)


def follow_umask(folder: Path) -> None:
    """Gives the weights the permissions of any new file. safetensors makes them private."""
    for path in folder.rglob("*.safetensors"):
        path.chmod(path.parent.stat().st_mode & 0o666)


def _rules(tokenizer: PreTrainedTokenizerFast) -> list[object]:
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    return [state["normalizer"], state["pre_tokenizer"], state["model"]["type"], tokenizer.get_vocab()]


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(path.read_bytes())
    yield content
    write_json(path, content)
