import pytest

from mimotrain.data_collate import load_tokenizer
from mimotrain.pretrain.cli import main
from mimotrain.pretrain.config import load_config, recipe_names


@pytest.mark.parametrize("name", recipe_names())
@pytest.mark.parametrize("nproc", ["1", "2"])
def test_every_recipe_has_a_plan(name, nproc):
    assert main(["plan", name, "--nproc", nproc]) == 0


def test_the_second_llava_stage_writes_vicuna_s_format():
    tokenizer = load_tokenizer("bytes", load_config("llava-stage2").data.chat_template)
    turns = [{"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("user", "R")]]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert text.endswith("answers to the user's questions. USER: Q ASSISTANT: A<|eos|>USER: R ASSISTANT:")


def test_freezing_a_recipe_s_module_drops_its_adapters():
    language = load_config("smol-llava", ["model.language.frozen=true"]).model.language
    assert language.frozen and language.lora is None
