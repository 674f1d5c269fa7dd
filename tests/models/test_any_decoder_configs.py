"""What the second tier makes of a config.json's positions, rates, token ids and options."""

import json
import re

import pytest
import torch
from commands import call
from decoders import assert_as_plain_loop, loaded, store_decoder, text_job
from harness import long, train
from remote_decoder import store_remote

from mimotrain.data_collate import load_tokenizer
from mimotrain.mimo_models import ModelError
from mimotrain.pretrain import ConfigError
from mimotrain.pretrain.config import load_config, overridden


def edited(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return folder


def test_positions_that_start_after_the_padding_s_are_fewer(tmp_path):
    job, own = text_job(tmp_path, store_decoder("roberta", tmp_path / "in", max_position_embeddings=64))
    (tmp_path / "my.txt").write_text("Every window is full. " * 50)
    own = f"{own} data.train={tmp_path}/my.txt train.train_iters=1"
    with pytest.raises(ModelError, match="RobertaForCausalLM takes at most 62 tokens"):
        train(job, f"{own} data.seq_length=63")
    assert train(job, f"{own} data.seq_length=62").steps


@pytest.mark.parametrize("kind", ["mpt", long("nemotron_h")])
def test_a_rate_that_the_config_has_and_the_model_ignores_is_refused(tmp_path, kind):
    job, own = text_job(tmp_path, store_decoder(kind, tmp_path / "in"))
    with pytest.raises(ModelError, match="hidden_dropout does nothing"):
        train(job, f"{own} model.language.hidden_dropout=0.1 model.language.attention_dropout={0.1 * (kind != 'mpt')}")


def test_a_second_table_of_tokens_grows_with_the_first(tmp_path):
    source = store_decoder("gemma4_text", tmp_path / "in", vocab_size=259, vocab_size_per_layer_input=259)
    train(*text_job(tmp_path, source), output="run")
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert loaded(tmp_path / "out")(torch.tensor([[5, 262]])).logits.shape == (1, 2, 263)


def test_options_of_a_call_in_config_json_are_not_taken(tmp_path):
    source = store_decoder("gpt2", tmp_path / "in")
    job, own = text_job(tmp_path, edited(source, return_dict=False, output_attentions=True))
    train(job, own, output="run")
    status, output = call("export", tmp_path / "run", tmp_path / "out")
    assert status == 0, output


def test_an_export_pads_its_answers_with_the_run_s_tokenizer(tmp_path):
    source = store_decoder("gpt2", tmp_path / "in", pad_token_id=65, bos_token_id=66)
    assert_as_plain_loop(source, tmp_path)
    defaults, tokenizer = loaded(tmp_path / "out").generation_config, load_tokenizer("bytes")
    assert (defaults.bos_token_id, defaults.pad_token_id) == (tokenizer.bos_token_id, tokenizer.pad_token_id)


def test_a_stage_on_another_config_is_told_the_keys_that_differ(tmp_path):
    job, own = text_job(tmp_path, store_decoder("gpt2", tmp_path / "in"))
    train(job, own, output="run")
    other = store_decoder("gpt2", tmp_path / "other", n_inner=40)
    with pytest.raises(ConfigError, match=r'transformers_config=\{"n_inner": 40\} \(was \{"n_inner": 48\}\)'):
        train(job, f"{own} model.language.from_pretrained={other} checkpoint.pretrained_checkpoint={tmp_path}/run")


@pytest.mark.parametrize("flags", [[], ["--adapter"]])
def test_the_card_of_remote_code_loads_its_model(tmp_path, monkeypatch, flags):
    job, own = text_job(tmp_path, store_remote(tmp_path / "in"))
    own = [job, *own.split(), "model.language.lora.rank=2", f"output_dir={tmp_path}/run", "--trust-code"]
    assert call("train", *own)[0] == 0
    assert call("export", tmp_path / "run", tmp_path / "out", "--trust-code", *flags)[0] == 0
    monkeypatch.chdir(tmp_path / "out")
    monkeypatch.setattr("builtins.input", lambda question: pytest.fail(question))
    [code] = re.findall(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)
    exec(code, {})


@pytest.mark.parametrize("kind", ["inkling_text", long("inkling2_text")])
def test_a_target_without_a_logit_stops_the_run(tmp_path, kind):
    """These predict fewer tokens than they embed. A placeholder among the others is no target."""
    job, own = text_job(tmp_path, store_decoder(kind, tmp_path / "in", unpadded_vocab_size=259))
    assert train(job, own).steps
    (tmp_path / "my.txt").write_text("a<|user|>" * 400)
    with pytest.raises(ModelError, match="predicts only its first 259 tokens, and the data has the target 259"):
        train(job, f"{own} data.train={tmp_path}/my.txt data.trust_special_tokens=true")


def test_every_way_to_a_config_asks_before_it_takes_a_model_s_code(tmp_path):
    own, plain = [f"model.language.from_pretrained={store_remote(tmp_path / 'in')}"], load_config("text")
    for build, start in ((load_config, "text"), (overridden, plain)):
        with pytest.raises(ConfigError, match="has code that is not run unasked"):
            build(start, own)
        trusted = build(start, own, trust_code=True)
        assert overridden(trusted, ["seed=1"]).model.remote_code == trusted.model.remote_code != []
