"""Pairs of a chosen and a rejected answer, against `apply_chat_template` on each conversation alone."""

import csv
import json

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from small_encoders import audio_encoder, image_encoder
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mimotrain import data_collate as dc

TOKENIZER = dc.load_tokenizer("bytes")
EYE = {"eye": image_encoder(2)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        Image.new("RGB", (2, 2)).save(name)


def opened(*records, tokenizer=TOKENIZER, encoders=EYE, pairs=True, **settings):
    with open("data.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    settings = dc.DataSettings(train="data.jsonl", **settings)
    return dc.open_corpus(settings.train, settings, tokenizer, encoders, pairs=pairs)


def user(content):
    return {"role": "user", "content": content}


def answer(content):
    return {"role": "assistant", "content": content}


def pair(prompt="Sky?", chosen="Blue.", rejected="Plaid.", **keys):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **keys}


def assert_is_the_template_s(sample, prompt, chosen, rejected, tokenizer=TOKENIZER):
    def ids(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    start = len(ids(prompt, add_generation_prompt=True))
    first, second = ids([*prompt, answer(chosen)]), ids([*prompt, answer(rejected)])
    assert sample.fork == (start - 1, len(first))
    assert sample.tokens[:-1].tolist() == first + second[start - 1 :]
    assert sample.tokens[1:][sample.targets].tolist() == first[start:] + second[start:]
    assert [branch.tokens[:-1].tolist() for branch in sample.branches()] == [first, second]


def only_batch(corpus, **share):
    [batch] = next(dc.load_steps(corpus, [range(len(corpus))], dc.Share(micro_batch_size=9, **share))).micro_batches
    return batch


SKY, BLUE, PLAID = user("Sky?"), answer("Blue."), answer("Plaid.")
SHAPES = {
    "texts": pair(),
    "lists of turns": pair([SKY], [BLUE], [PLAID]),
    "whole conversations": {"chosen": [SKY, BLUE], "rejected": [SKY, PLAID]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Sky?"}],
        "chosen": {"from": "gpt", "value": "Blue."},
        "rejected": {"from": "gpt", "value": "Plaid."},
    },
    "Alpaca": {"instruction": "Sky?", "input": "", "chosen": "Blue.", "rejected": "Plaid."},
    "oumi": {"chosen_messages": [SKY, BLUE], "rejected_messages": [SKY, PLAID]},
    "ms-swift": {"messages": [SKY, BLUE], "rejected_response": "Plaid."},
    "ms-swift, with both conversations": {"messages": [SKY, BLUE], "rejected_messages": [SKY, PLAID]},
    "a query and a response": {"query": "Sky?", "response": "Blue.", "rejected_response": "Plaid."},
    "UltraFeedback": pair("Sky?", [SKY, BLUE], [SKY, PLAID]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_gives_the_same_pair(name):
    corpus = opened(SHAPES[name])
    assert_is_the_template_s(corpus.sample(0), [SKY], "Blue.", "Plaid.")
    assert corpus.turns(0) == ("Sky?", "Blue.") and not corpus.warnings


@pytest.mark.parametrize("name", SHAPES)
def test_the_default_objective_refuses_each_shape_and_names_dpo(name):
    with pytest.raises(dc.DataError, match=r"line 1.*preference data.*objective\.type: dpo"):
        opened(SHAPES[name], pairs=False)


def test_a_table_with_names_of_its_own():
    with open("data.csv", "w") as file:
        csv.writer(file).writerows([["Q", "Good", "Bad"], ["Sky?", "Blue.", "Plaid."]])
    settings = dc.DataSettings(train="data.csv", columns={"prompt": "q", "chosen": "good", "rejected": "bad"})
    corpus = dc.open_corpus("data.csv", settings, TOKENIZER, {}, pairs=True)
    assert_is_the_template_s(corpus.sample(0), [SKY], "Blue.", "Plaid.")


HISTORY = [{"role": "system", "content": "Be brief."}, user("Sea?"), answer("Green."), SKY]


@pytest.mark.parametrize(
    "record",
    [
        pair(HISTORY),
        pair(system="Be brief.", history=[["Sea?", "Green."]]),
        pair(HISTORY[:2], [*HISTORY[2:], BLUE], [*HISTORY[2:], PLAID]),
        {"chosen": [*HISTORY, BLUE], "rejected": [*HISTORY, PLAID]},
        {"messages": [*HISTORY, BLUE], "rejected_response": "Plaid."},
        {"messages": HISTORY, "chosen": BLUE, "rejected": PLAID},
    ],
)
def test_earlier_answers_are_part_of_the_prompt(record):
    corpus = opened(record)
    assert_is_the_template_s(corpus.sample(0), HISTORY, "Blue.", "Plaid.")
    assert not corpus.warnings


@pytest.mark.parametrize(("chosen", "rejected"), [("Blue.", "Blue!"), ("Blue.", ""), ("", "Plaid.")])
def test_answers_that_start_alike_or_are_empty_keep_all_their_targets(chosen, rejected):
    corpus = opened(pair("Sky?", chosen, rejected))
    assert_is_the_template_s(corpus.sample(0), [SKY], chosen, rejected)
    assert any("empty answer" in each for each in corpus.warnings) == ("" in (chosen, rejected))


def test_a_prompt_whose_last_token_merges_with_one_answer():
    merges = [(" ", "B"), (":", " "), ("t", ": "), ("n", "t")]  # They give `nt|:| B`, but `n|t: |P`.
    tokens = ["<eos>", *map("".join, merges), *map(chr, range(10, 127))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    backend = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=template)
    for chosen, rejected in [("Blue.", "Plaid."), ("Plaid.", "Blue.")]:
        sample = opened(pair("Sky?", chosen, rejected), tokenizer=tokenizer, encoders={}).sample(0)
        for branch, text in zip(sample.branches(), (chosen, rejected), strict=True):
            assert branch.tokens[:-1].tolist() == tokenizer.apply_chat_template([SKY, answer(text)], return_dict=False)
            targets = tokenizer.convert_ids_to_tokens(branch.tokens[1:][branch.targets].tolist())
            assert "".join(targets).strip() == f"{text}<eos>"
        assert not sample.targets[: sample.fork[0]].any()


def picture(name):
    return user([{"type": "image", "image": name}, {"type": "text", "text": "Sky?"}])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (pair(rejected="Blue."), "answers are equal"),
        ({"chosen": [SKY, BLUE], "rejected": [SKY, BLUE]}, "answers are equal"),
        ({"chosen": [SKY, BLUE], "rejected": [user("Sea?"), PLAID]}, "prompts differ.* turn 1"),
        ({"chosen": [SKY, BLUE, SKY, BLUE], "rejected": [SKY, PLAID, SKY, PLAID]}, "prompts differ.* turn 2"),
        ({"chosen": [picture("a.png"), BLUE], "rejected": [picture("b.png"), PLAID]}, "prompts differ.* other media"),
        (pair(images=["a.png"], rejected_images=["b.png"]), "prompts differ.*rejected_images"),
        ({"chosen": [SKY, BLUE], "rejected": [SKY]}, "rejected conversation has no answer"),
        ({"messages": [SKY, BLUE]}, "no rejected answer.*takes only pairs"),
        ({"prompt": "Sky?", "completion": "Blue.", "rejected": ""}, "no rejected answer"),
        ({"prompt": "Sky?", "rejected": "Plaid."}, "no chosen one"),
        ({"chosen": "Human: Sky? Blue.", "rejected": "Human: Sky? Plaid."}, "no 'prompt'"),
        (pair([SKY, BLUE]), "prompt ends with an answer"),
        (pair(rejected=1.5), "not a string"),
    ],
)
def test_a_bad_pair_is_named_with_its_cause(record, cause):
    with pytest.raises(dc.DataError, match=f"line 2.*{cause}"):
        opened(pair(), record)


@pytest.mark.parametrize("source", ["a.txt", dc.Source(synthetic={"count": 2})])
def test_data_without_records_has_no_pairs(source):
    with open("a.txt", "w") as file:
        file.write("The sky is blue.")
    with pytest.raises(dc.DataError, match=r"objective\.type: dpo` needs records"):
        dc.open_corpus(source, dc.DataSettings(train=source), TOKENIZER, {}, pairs=True)


def test_seq_length_bounds_the_prompt_with_one_answer():
    corpus = opened(pair(), pair(), seq_length=13)
    assert corpus.index.lengths.tolist() == [20, 20]
    step = next(dc.load_steps(corpus, [[0, 1]], dc.Share(micro_batch_tokens=13)))
    assert [batch["cu_seqlens"].tolist() for batch in step.micro_batches] == [[0, 20], [0, 20]]
    for record in (pair(), pair("Sky?", "Plaid.", "Blue.")):
        with pytest.raises(dc.DataError, match=r"needs 13 tokens, but data\.seq_length is 12"):
            opened(record, seq_length=12)


def test_truncation_cuts_each_answer():
    corpus = opened(pair(), seq_length=9, truncate=True)
    sample = corpus.sample(0)
    assert TOKENIZER.decode(sample.tokens[1:][sample.targets]) == "BluPla" and "cut 1 of 1" in corpus.warnings[0]
    with pytest.raises(dc.DataError, match=r"equal within data\.seq_length"):
        opened(pair(rejected="Blur."), seq_length=9, truncate=True)


def test_a_row_of_pairs_with_a_bad_record_and_padding():
    records = pair("Q", "A", "BC"), pair(rejected="Blue."), pair("QQ", "A", "B")
    batch = only_batch(opened(*records, on_bad_record="skip"), pad_multiple=20)
    assert batch["cu_seqlens"].tolist() == [0, 9, 10, 19, 20]
    assert batch["forks"].tolist() == [[2, 5], [10, 10], [13, 16]] and batch["forks"].dtype == torch.int64
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 2, 3, 4, 5, 0, 0, 1, 2, 3, 4, 5, 3, 4, 5, 0]]
    assert TOKENIZER.decode(batch["labels"][batch["loss_mask"] > 0]) == "A<|eos|>BC<|eos|>A<|eos|>B<|eos|>"


def test_a_pair_that_fails_in_its_step_still_forks_and_has_no_targets():
    corpus = opened(pair(), pair(), on_bad_record="skip")
    step = next(dc.load_steps(corpus, [[0, 1]], dc.Share(micro_batch_size=2)))
    step.skip({0: "its image is damaged"})
    [batch] = step.micro_batches
    assert batch["forks"].tolist() == [[5, 12], [25, 32]]
    assert not batch["loss_mask"][0, :20].any() and batch["loss_mask"][0, 20:].any()


def test_a_row_without_samples_has_no_forks():
    step = next(dc.load_steps(opened(pair()), [[0]], dc.Share(replicas=2, replica=1)))
    assert step.micro_batches[0]["forks"].shape == (0, 2)


def grid(size):
    frames = max(size.frames, 1)
    return dc.ItemLayout(4 * frames, positions=np.indices((frames, 2, 2)).reshape(3, -1))


@pytest.mark.parametrize("mrope", [False, True])
def test_media_come_once_and_each_answer_has_the_positions_that_it_has_alone(mrope):
    soundfile.write("a.wav", np.zeros(60), 1000)
    encoders = {
        "eye": dc.MediaEncoder("image", None, dict, layout=grid, mrope=mrope),
        "ear": audio_encoder(lambda samples: samples // 20, dict, 1000),
    }
    media = {"images": ["a.png"], "video": ["a.png", "b.png"], "audio": "a.wav"}
    batch = only_batch(opened(pair("Sky?", [BLUE], [PLAID], **media), encoders=encoders))
    chosen, rejected = (
        only_batch(opened({"messages": [SKY, each], **media}, encoders=encoders, pairs=False)) for each in (BLUE, PLAID)
    )
    [(shared, second)] = batch["forks"].tolist()
    for key in ("input_ids", "position_ids", "loss_mask"):
        assert torch.equal(batch[key][..., :second], chosen[key])
        assert torch.equal(torch.cat([batch[key][..., :shared], batch[key][..., second:]], -1), rejected[key])
    assert [batch["modality_inputs"][name]["lengths"].tolist() for name in encoders] == [[4, 8], [3]]
    for name in encoders:
        assert torch.equal(batch["modality_inputs"][name]["positions"], chosen["modality_inputs"][name]["positions"])


def test_an_answer_cannot_follow_a_placeholder():
    plain = dc.load_tokenizer("bytes", chat_template="plain")
    with pytest.raises(dc.DataError, match=r"image within an answer or right before it.*`plain`"):
        opened(pair(image="a.png"), tokenizer=plain)
    closed = dc.ItemLayout(2, text="<image><image>.", placeholder="<image>")
    encoders = {"eye": dc.MediaEncoder("image", None, dict, layout=lambda size: closed)}
    sample = opened(pair(image="a.png"), tokenizer=plain, encoders=encoders).sample(0)
    assert plain.decode(sample.tokens[:-1]) == "<image><image>.Blue.\n.Plaid.\n"


def test_generation_is_compared_with_the_chosen_answer():
    [(prompt, expected)] = dc.answer_prompts(opened(pair()), 0)
    assert TOKENIZER.decode(prompt["input_ids"][0]) == "<|user|>Sky?<|assistant|>" and "forks" not in prompt
    assert TOKENIZER.decode(expected) == "Blue.<|eos|>"


def test_one_file_has_an_index_and_a_fingerprint_for_each_use():
    paired = opened(SHAPES["UltraFeedback"] | {"messages": [SKY, BLUE]})
    alone = dc.open_corpus("data.jsonl", paired.settings, TOKENIZER, EYE)
    assert paired.has_pairs and not alone.has_pairs and alone.sample(0).fork is None
    assert paired.fingerprint != alone.fingerprint and not paired.warnings
    assert opened(pair()).fingerprint != opened(pair(rejected="Plaid!")).fingerprint


def test_a_conversation_keeps_the_digest_that_checkpoints_hold():
    corpus = opened({"messages": [SKY, BLUE], "image": "a.png"}, pairs=False)
    assert corpus.record_digests.tolist() == [385053787933973677]
