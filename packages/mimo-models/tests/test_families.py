"""The registry of families, and the rule that no weight goes unmapped in silence."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mimotrain import mimo_models
from mimotrain.mimo_models import Export, ModelDescription, ModelError, ModelSettings, starting_weights
from mimotrain.mimo_models.families.base.encoder import EncoderFamily
from mimotrain.mimo_models.families.base.language import LanguageFamily
from mimotrain.mimo_models.families.base.vision_transformer import TransformersTower
from mimotrain.mimo_models.families.base.whole import WholeFamily

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_no_family_is_named_outside_its_folder():
    names = [name for kind in (LanguageFamily, EncoderFamily, WholeFamily) for name in kind.registry]
    assert {"llama", "whisper", "llava"} <= set(names)
    files = [path for path in Path(mimo_models.__file__).parent.rglob("*.py") if "families" not in path.parts]
    # A clip in small letters and without quotes is a piece of audio.
    pattern = "|".join('"clip"|CLIP' if name == "clip" else f"(?i:{name})" for name in names)
    assert not [(path.name, found) for path in files for found in re.findall(pattern, path.read_text())]


def test_an_unknown_family_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'gemma' is none of deepseek_v3, gemma3, llama, mistral"):
        ModelSettings(language={"architecture": "gemma", "num_layers": 1, "hidden_size": 8, "num_attention_heads": 2})


@pytest.fixture
def pretrained(tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, vocab_size=9)).save_pretrained(tmp_path)
    settings = ModelSettings(language={"from_pretrained": str(tmp_path)})
    return ModelDescription.of(settings, tokenizer_size=9, seq_length=8)


def test_a_stored_weight_that_no_rule_maps_is_refused(pretrained, tmp_path):
    def add(key):
        save_file(load_file(tmp_path / "model.safetensors") | {key: torch.ones(8)}, tmp_path / "more")
        (tmp_path / "more").replace(tmp_path / "model.safetensors")

    add("model.layers.0.self_attn.rotary_emb.inv_freq")
    starting_weights(pretrained, "language")
    add("model.layers.0.self_attn.q_proj.bias")
    with pytest.raises(ModelError, match=r"q_proj\.bias, for which llama has no place"):
        starting_weights(pretrained, "language")


def test_an_export_fills_in_no_weight_that_the_family_does_not_list(pretrained, tmp_path):
    from tokenizers import Tokenizer, models

    stored, weight_map = load_file(tmp_path / "model.safetensors"), pretrained.settings.language.family.weight_map
    weights = {f"language.{ours}": stored[f"model.{key}".replace("*", "0")] for ours, key in weight_map.keys.items()}
    weights = {name.replace("*", "0"): values for name, values in weights.items()}
    weights["language.output.weight"] = stored["lm_head.weight"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])))
    export = Export(pretrained, list(weights), weights.__getitem__, tokenizer, [0])
    export.write(tmp_path / "whole")
    torch.testing.assert_close(load_file(tmp_path / "whole/model.safetensors"), stored)
    with pytest.raises(ModelError, match=r"model\.norm\.weight, which the trained model lacks"):
        replace(export, names=weights.keys() - {"language.final_norm.weight"}).write(tmp_path / "part")


@pytest.mark.parametrize(
    ("base", "missing"), [(TransformersTower, "encode, media_class"), (WholeFamily, "can_export, export_parts")]
)
def test_a_family_that_lacks_members_is_refused_where_it_is_defined(base, missing):
    with pytest.raises(TypeError, match=f"Unfinished must define {missing}$"):

        class Unfinished(base):
            name = "unfinished"

    assert "unfinished" not in base.registry
