"""Answers in batches are those of each prompt alone, and transformers'."""

import base64
import contextlib
import json
import os
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from commands import call, run
from harness import conversation, long, make_job, train
from whole_models import ragged_job, store_qwen, store_smolvlm, their_inputs

from mimotrain import pgroups
from mimotrain.data_collate import end_of_turn_ids
from mimotrain.mimo_models import (
    BuildOptions,
    LayerNumerics,
    ModelDescription,
    ModelSettings,
    Prompt,
    build_module,
)
from mimotrain.mimo_models.modules.generation import Generation
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain.cli import _parse, main
from mimotrain.pretrain.commands.prompts import requests_of

SAMPLING = "--temperature", 0.8, "--top-k", 20, "--top-p", 0.9
HYBRID = {"architecture": "qwen3_5_moe", "num_experts": 4, "linear_num_value_heads": 8}


def rows_of(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def evaluated(source, folder, *flags):
    (path := folder / "answers.jsonl").unlink(missing_ok=True)
    status, output = call("eval", source, "--generate", "--predictions", path, *flags)
    assert status == 0, output
    return rows_of(path.read_text())


class InTiles(LayerNumerics):
    def virtual_layout(self, module):
        return 4, 2


@torch.no_grad()
def batched_and_uncached(language, numerics):
    world, sizes = pgroups.start(), {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4}
    settings = ModelSettings(language=sizes | language | {"num_query_groups": 2, "init_method_std": 0.2})
    groups, options = pgroups.create_groups(world, pgroups.Grid([0])), BuildOptions(numerics=numerics())
    [model] = build_module(
        ModelDescription(settings, 50, 128), "language", groups, device=world.device, options=options
    )
    torch.manual_seed(0)
    for parameter in model.parameters():  # Or LoRA would add nothing.
        parameter.add_(0.05 * torch.randn_like(parameter))
    # Lengths on both sides of the convolution's span and the delta rule's chunk, and how many tokens follow each.
    lengths, steps = [3, 70, 1, 9], [4, 1, 5, 2]
    texts = [torch.randint(50, (1, length + more)) for length, more in zip(lengths, steps, strict=True)]
    found, going = [[] for _ in texts], [0, 1, 2, 3]
    with contextlib.closing(Generation(model)) as generation:
        logits = generation.start([Prompt(text[:, :length]) for text, length in zip(texts, lengths, strict=True)])
        for step in range(max(steps) + 1):
            for sample, row in zip(going, logits, strict=True):
                found[sample].append(row)
            if rows := [row for row, sample in enumerate(going) if step < steps[sample]]:
                generation.keep(rows)
                going = [going[row] for row in rows]
                logits = generation.step([int(texts[sample][0, lengths[sample] + step]) for sample in going])
    for text, length, rows in zip(texts, lengths, found, strict=True):
        with model.config.tiling.in_one_block():
            whole = model(text, torch.arange(text.size(1))[None], torch.tensor([0, text.size(1)]))
        torch.testing.assert_close(torch.stack(rows), whole[0, length - 1 :], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("numerics", [LayerNumerics, InTiles])
@pytest.mark.parametrize("language", [{"lora": {"rank": 2}}, HYBRID])
def test_a_shrinking_batch_has_the_logits_of_each_whole_text(language, numerics):
    run_ranks(batched_and_uncached, 1, language, numerics, reuse=True)


def their_answer(model, processor, record, folder, sampled):
    from mimotrain.pretrain.inference.answers import Encoded, _generator
    from mimotrain.pretrain.inference.media_keys import keys_of_paths

    inputs, start = their_inputs(processor, record, folder)
    prompt = {key: x[:, :start] if x.shape == inputs["input_ids"].shape else x for key, x in inputs.items()}
    keys = keys_of_paths([str(folder / name) for name in record.get("image", []) + record.get("video", [])])
    torch.set_rng_state(_generator(5, Encoded(Prompt(prompt["input_ids"]), keys)).get_state())
    options = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9} if sampled else {}
    stop_ids = list(end_of_turn_ids(processor.tokenizer))
    tokens = model.generate(**prompt, **options, max_new_tokens=8, eos_token_id=stop_ids)[0, start:]
    return processor.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    "kind", ["qwen3_vl", *map(long, ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "idefics3"])]
)
def test_greedy_and_sampled_answers_to_images_video_and_text_are_transformers(kind, tmp_path):
    (store_smolvlm if kind == "idefics3" else store_qwen)(tmp_path / "model", kind)
    job = ragged_job(tmp_path, "model", videos=kind != "idefics3")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    records = json.loads((tmp_path / "train.json").read_text())
    for flags in (), (*SAMPLING, "--seed=5"):
        ours = [row["prediction"] for row in evaluated(job, tmp_path, "--max-new-tokens", 8, *flags)]
        assert ours == [their_answer(model, processor, record, tmp_path, bool(flags)) for record in records]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with an image and an audio encoder, which has learnt that answers end."""
    job = make_job(tmp_path_factory.mktemp("generation"), [0, 2, 1, 0, 1, 1], clips=[0, 1])
    train(job, "train.train_iters=8 optimizer.lr=3e-2 batch.micro_batch_size=8", output="run")
    return job.parent / "run"


def test_a_sampled_answer_follows_from_the_seed_and_its_own_prompt(trained, tmp_path):
    flags = *SAMPLING, "--max-new-tokens", 12
    rows = evaluated(trained, tmp_path, *flags, "--seed", 1)
    assert {row["whole"] for row in rows} == {True, False} and len({len(row["prediction"]) for row in rows}) > 3

    records = json.loads((trained.parent / "valid.json").read_text())
    lines = [
        {"prompt": each["conversations"][0]["value"], "image": each["image"], "audio": each["audio"]}
        for each in records
    ]
    (prompts := trained.parent / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines[::-1])))

    def generated(*more):
        found = rows_of(call("generate", trained, "--prompts", prompts, *flags, *more)[1])
        return [(row["prediction"].strip(), row["whole"]) for row in found[::-1]]

    expected = [(row["prediction"], row["whole"]) for row in rows]
    assert generated("--seed=1", "--batch-size", 3) == expected
    assert generated("--seed=2") != expected


def test_media_without_names_of_their_own_get_their_own_draws(trained, tmp_path):
    """At this temperature, the draws alone decide an answer."""
    pictures = [trained.parent / f"valid-1-{number}.png" for number in range(2)]
    media = [{"image": f"data:image/png;base64,{base64.b64encode(each.read_bytes()).decode()}"} for each in pictures]
    for folder, picture in zip(("cats", "dogs"), pictures, strict=True):
        (tmp_path / folder).mkdir()
        media.append({"image": str(shutil.copy(picture, tmp_path / folder / "0.png"))})
    soundfile.write(tmp_path / "talk.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 16000), 8000)
    media += [{"audio": "talk.wav", "offset": offset, "duration": 0.1} for offset in (0, 1)]
    (data := tmp_path / "valid.json").write_text(json.dumps([conversation("a", "b", **each) for each in media]))
    rows = evaluated(trained, tmp_path, f"data.valid={data}", "--temperature=1e6", "--max-new-tokens=12")
    answers = [row["prediction"] for row in rows]
    assert answers[:2] == answers[2:4] and len(set(answers)) == 4


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), (*SAMPLING, "--seed=-3")])
def test_ranks_batch_size_and_numerics_change_no_answer(trained, tmp_path, flags):
    flags = *flags, "--max-new-tokens", 24
    rows = evaluated(trained, tmp_path, *flags)
    assert evaluated(trained, tmp_path, *flags, "--batch-size", 1) == rows
    assert evaluated(trained, tmp_path, *flags, "numerics=bitwise") == rows
    run("eval", trained, "--generate", *flags, "--nproc", 2, "--predictions", "two.jsonl", cwd=tmp_path)
    assert rows_of((tmp_path / "two.jsonl").read_text()) == rows


def batches_of(*arguments):
    """Returns the lengths of the prompts in each batch of a command, and its output."""
    from commands import _captured

    batches, start = [], Generation.start

    def noting(self, prompts):
        batches.append([prompt.tokens.size(1) for prompt in prompts])
        return start(self, prompts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generation, "start", noting)
        return batches, _captured(list(map(str, arguments)))[1]


def test_long_prompts_make_small_batches_and_bitwise_numerics_none(trained, tmp_path):
    def generate(lengths, *flags):
        (tmp_path / "prompts.txt").write_text("".join("a" * length + "\n\n" for length in lengths))
        arguments = trained, "--prompts", tmp_path / "prompts.txt", "--no-chat", "--max-new-tokens=2", *flags
        return run_ranks(batches_of, 1, "generate", *arguments, reuse=True)[0]

    batches, output = generate([1, 2, 3, 4, 5, 4095, 6, 7, 8], "--batch-size=4", "data.seq_length=4095")
    assert batches == [[1, 2, 3, 4], [5, 4095, 6], [7, 8]]
    assert len(rows_of(output)) == 9 and "line 11: the answer was cut at data.seq_length" in output
    batches, output = generate([1, 2], "--batch-size=4", "numerics=bitwise")
    assert batches == [[1], [2]] and "makes no use of --batch-size" in output
    assert "line 3: the prompt takes 129 tokens" in generate([1, 129])[1]


def threads_of(*arguments):
    from commands import _captured

    threads, start, before = [], Generation.start, torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generation, "start", lambda *given: threads.append(torch.get_num_threads()) or start(*given))
        torch.set_num_threads(2)
        _captured(list(map(str, arguments)))
        torch.set_num_threads(before)
    return threads


def test_bitwise_numerics_generate_on_one_thread(trained):
    arguments = "generate", trained, "--prompt=a", "--max-new-tokens=1", "numerics=bitwise"
    assert run_ranks(threads_of, 1, *arguments, reuse=True) == [[1]]


def test_one_prompt_prints_its_answer_and_several_print_json(trained):
    flags = "--image", trained.parent / "valid-2-0.png", "--max-new-tokens=5", "--top-k=3"
    rows = rows_of(call("generate", trained, "--prompt=a", "--prompt=bcd", *flags)[1])
    assert [(row["prompt"], row["media"]) for row in rows] == [(text, [str(flags[1])]) for text in ("a", "bcd")]
    status, output = call("generate", trained, "--prompt=bcd", *flags)
    assert (status, output.strip()) == (0, rows[1]["prediction"]) and output.endswith("\n")


def prompts_in(path):
    return [(each.text, each.files) for each in requests_of(_parse(["generate", "RUN", "--prompts", str(path)]))]


def test_a_line_of_text_loses_the_spaces_at_its_end(tmp_path):
    (path := tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbf{a} b \r\n\r\n  c\t\r\n")
    assert prompts_in(path) == [("{a} b", []), ("  c", [])]


@pytest.mark.parametrize("name", ["p.jsonl", "p.ndjson", "p.jsonl.txt"])
def test_lines_of_json_are_known_under_any_name(tmp_path, name):
    uris = ["data:image/png;base64,a//b", "file:///a.png"]
    (tmp_path / name).write_text(json.dumps({"image": ["a.png", *uris], "prompt": "a "}))
    assert prompts_in(tmp_path / name) == [("a ", [str(tmp_path / "a.png"), *uris])]


def test_paths_in_a_pipe_are_from_the_working_directory():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write('{"prompt": "a", "image": "a.png"}')
        pipe.close()
        assert prompts_in(f"/dev/fd/{reading}") == [("a", ["a.png"])]


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        ("eval RUN --top-p 0.5", "", "--top-p does nothing without --generate"),
        ("eval RUN --seed 0", "", "--seed does nothing without --generate"),
        ("eval RUN --generate --seed 1", "", "--seed does nothing in greedy decoding"),
        ("eval RUN --generate --top-k 2 --seed=x", "", "not a whole number"),
        ("generate RUN --prompt a --temperature 0 --top-k 2", "", "do nothing with --temperature 0"),
        ("generate RUN --prompt a --temperature nan", "", "nan is not 0, or a number"),
        ("generate RUN --prompt a --top-p 0", "", "0 is not a number above 0"),
        ("generate RUN --prompt a --prompts p.jsonl", "", "not allowed with"),
        ("generate RUN --prompt a --image a.png --prompt b --image b.png", "", "which --image goes with which"),
        ("generate RUN --prompts other.txt", "", "cannot read other.txt"),
        ("generate RUN --prompts p.jsonl", " ", "holds no prompts"),
        ("generate RUN --prompts p.jsonl", "\na", "line 2: it is not JSON: Expecting value at column 1"),
        ("generate RUN --prompts p.csv", "", "takes lines of text, or of JSON"),
        ("generate RUN --prompts p.jsonl", '{"text": "a"}', "whose `prompt` is text"),
        ("generate RUN --prompts p.jsonl", '{"prompt": "a", "picture": "b"}', "`picture` is not one of"),
        ("generate RUN --prompts p.jsonl", '{"prompt": "a", "image": [1]}', "`image` must be a path"),
    ],
)
def test_bad_and_idle_flags_are_refused_before_the_run_is_opened(tmp_path, capsys, arguments, line, message):
    (tmp_path / "p.jsonl").write_text(line)
    with contextlib.chdir(tmp_path), pytest.raises(SystemExit, match=r"^2$"):
        raise SystemExit(main(arguments.split()))
    assert message in capsys.readouterr().err
