"""`keep_columns`, and `preprocess` functions that return several records."""

import json
from pathlib import Path

import pytest
import torch

from mimotrain import data_collate as dc

TOKENIZER = dc.load_tokenizer("bytes")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jsonl(*records):
    lines = (json.dumps({"prompt": "Q", "completion": "A"} | record) + "\n" for record in records)
    Path("data.jsonl").write_text("".join(lines))
    return "data.jsonl"


def opened(source, *keep_columns, **settings):
    return dc.open_corpus(source, dc.DataSettings(train=source, keep_columns=keep_columns, **settings), TOKENIZER, {})


def batches(corpus, ids, **share):
    return next(dc.load_steps(corpus, [ids], dc.Share(**{"micro_batch_size": len(ids)} | share))).micro_batches


def test_values_follow_their_samples():
    records = [{"completion": "A" * (n + 1), "Reward": n / 10, "tags": [n], "group": 2**24 + n} for n in range(4)]
    corpus = opened(jsonl(*records), "Reward", "tags", "group")
    for batch in batches(corpus, [3, 0, 2, 1], micro_batch_size=2):
        ids, columns = batch["sample_ids"].tolist(), batch["columns"]
        assert columns["Reward"].dtype == torch.float64 and columns["Reward"].tolist() == [n / 10 for n in ids]
        assert columns["tags"] == [[n] for n in ids] and columns["group"].tolist() == [2**24 + n for n in ids]
    assert not corpus.warnings
    assert "columns" not in batches(opened("data.jsonl"), [0])[0]


def test_a_table_s_cells_become_numbers_and_long_ids_keep_their_digits():
    Path("data.csv").write_text(f"prompt,completion,reward,good,id\nQ,A,-0.5,TRUE,{2**53 + 1}\nQ,B,2,false,{2**60}\n")
    columns = batches(opened("data.csv", "reward", "good", "id"), [0, 1])[0]["columns"]
    assert (columns["reward"].tolist(), columns["good"].tolist()) == ([-0.5, 2], [1, 0])
    assert columns["id"] == [str(2**53 + 1), str(2**60)]


def test_one_text_among_numbers_makes_every_batch_s_column_a_list_with_a_warning():
    corpus = opened(jsonl({"reward": 1}, {"reward": "0.5"}), "reward")
    assert batches(corpus, [0])[0]["columns"] == {"reward": [1]}
    [warning] = corpus.warnings
    assert "'reward' has numbers" in warning and "line 2: '0.5'" in warning


def test_decimal_commas_get_a_warning():
    Path("data.csv").write_text("prompt;completion;reward\nQ;A;0,5\nQ;B;-1.250,25\n")
    [warning] = opened("data.csv", "reward").warnings
    assert "'reward' has numbers" in warning and "line 2: '0,5'" in warning


def test_a_kept_label_or_weight_is_for_the_objective_to_read():
    corpus = opened(jsonl({"label": False, "weight": 0.5}), "label", "weight")
    assert {name: each.tolist() for name, each in corpus.columns([0]).items()} == {"label": [0], "weight": [0.5]}


@pytest.mark.parametrize(("record", "cause"), [({}, "has no 'reward'"), ({"reward": float("nan")}, "not a finite")])
def test_a_record_without_a_usable_value_is_bad(record, cause):
    source = jsonl({"reward": 3, "tag": "a"}, record | {"tag": "b"})
    with pytest.raises(dc.DataError, match=f"line 2.*{cause}"):
        opened(source, "reward")
    columns = batches(opened(source, "reward", "tag", on_bad_record="skip"), [0, 1])[0]["columns"]
    assert (columns["reward"].tolist(), columns["tag"]) == ([3, 0], ["a", None])


def test_windows_of_text_have_no_columns():
    with pytest.raises(dc.DataError, match=r"plain text.*keep_columns"):
        opened(jsonl({"text": "Words.", "reward": 1}), "reward")


def test_the_fingerprint_covers_only_the_columns_that_are_kept():
    def fingerprints(*kept):
        return [opened(jsonl({"reward": reward}), *kept).fingerprint for reward in (1, 0.25)]

    first, second = fingerprints()
    assert first == second
    first, second = fingerprints("reward")
    assert first != second


SPLITTERS = """
def as_list(record):
    return [{"prompt": "Q", "completion": text, "reward": score} for text, score in record["scores"].items()]

def as_conversations(record):
    return [one_conversation({"completion": text}) for text in record["scores"]]

def one_conversation(record):
    return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": record["completion"]}]

def in_place(record):
    for record["completion"], record["reward"] in record.pop("scores").items():
        yield record

def failing(record):
    yield record
    raise KeyError("oops")
"""


def split(function):
    Path("split.py").write_text(SPLITTERS)
    path = jsonl({"scores": {"B": 1, "C": 2}}, {"scores": {}}, {"scores": {"D": 3}})
    return dc.Source(path=path, preprocess=f"split.py:{function}")


def answers(corpus):
    return "".join(corpus.turns(number)[1] for number in range(len(corpus)))


@pytest.mark.parametrize("function", ["as_list", "in_place"])
def test_preprocess_may_return_several_records_or_none(function):
    corpus = opened(split(function), "reward")
    assert answers(corpus) == "BCD" and corpus.columns([0, 1, 2])["reward"].tolist() == [1, 2, 3]
    assert corpus.name_of(1).endswith("line 1, part 2")


def test_a_list_of_turns_is_one_record():
    assert answers(opened(split("one_conversation"))) == "AAA"
    assert answers(opened(split("as_conversations"))) == "BCD"


def test_a_generator_that_raises_makes_a_bad_record_of_the_rest():
    with pytest.raises(dc.DataError, match=r"line 1, part 2: preprocess .* raised KeyError"):
        opened(split("failing"))
