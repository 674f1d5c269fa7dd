"""One of transformers' decoders continues each prompt of a batch as it would continue that prompt alone."""

import json

import pytest
import torch
from commands import call
from decoders import loaded, store_decoder, text_job
from harness import long, train

from mimotrain import pgroups
from mimotrain.data_collate import load_tokenizer
from mimotrain.mimo_models import ModelDescription, ModelSettings, Prompt, build_module
from mimotrain.pgroups.testing import run_ranks

TEXTS = [torch.arange(5, 25), torch.arange(40, 46), torch.arange(90, 103)]
NEW = 3


def logits_of_a_shrinking_batch(source):
    settings = ModelSettings(language={"from_pretrained": source})
    groups = pgroups.create_groups(pgroups.start(), pgroups.Grid(range(1)))
    description = ModelDescription.of(settings, tokenizer_size=263, seq_length=64)
    [chunk] = build_module(description, "language", groups, device=torch.device("cpu"))
    generation = settings.language.family.generation(chunk)
    logits = [generation.start([Prompt(text[None, :-NEW]) for text in TEXTS])]
    logits.append(generation.step([int(text[-NEW]) for text in TEXTS]))
    generation.keep([1, 2])
    logits.append(generation.step([int(text[-NEW + 1]) for text in TEXTS[1:]]))
    return torch.cat(logits), chunk.caching


@pytest.mark.parametrize(
    ("kind", "caching"),
    [("gpt2", "together"), ("mamba", "each"), ("openai-gpt", "none"), long("gemma3n_text", "together")],
)
@torch.no_grad()
def test_a_shrinking_batch_has_the_logits_of_each_whole_text(tmp_path, kind, caching):
    model = loaded(store_decoder(kind, tmp_path))
    whole = [model(text[None]).logits[0] for text in TEXTS]
    expected = [each[at] for at, kept in ((-4, whole), (-3, whole), (-2, whole[1:])) for each in kept]
    [(logits, way)] = run_ranks(logits_of_a_shrinking_batch, 1, str(tmp_path), reuse=True)
    assert way == caching
    torch.testing.assert_close(logits, torch.stack(expected), atol=1e-4, rtol=0)


def test_generate_gives_the_answers_of_the_export(tmp_path):
    job, own = text_job(tmp_path, store_decoder("gemma2", tmp_path / "in", vocab_size=259))
    train(job, f"{own} model.language.lora.rank=2", output="run")
    assert call("export", tmp_path / "run", tmp_path / "out")[0] == 0
    prompts, model, tokenizer = ["abc def fed", "f"], loaded(tmp_path / "out"), load_tokenizer("bytes")
    flags = [word for prompt in prompts for word in ("--prompt", prompt)]
    status, output = call("generate", tmp_path / "run", *flags, "--max-new-tokens", 12)
    assert status == 0, output
    for prompt, line in zip(prompts, output.splitlines()[-2:], strict=True):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].size(1) :]
        assert json.loads(line)["prediction"] == tokenizer.decode(answer, skip_special_tokens=True) != ""
