"""`valid_fraction` chooses a record's side by its content alone, and `max_valid_samples` caps the held-out side."""

import json
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from small_encoders import audio_encoder, image_encoder

from mimotrain import data_collate as dc
from mimotrain.data_collate.index import builder

TOKENIZER = dc.load_tokenizer("bytes")
ENCODERS = {"image": image_encoder(2), "audio": audio_encoder(lambda samples: 1, lambda clip: {}, 8000)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jsonl(records, name="data.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def questions(numbers):
    return [{"prompt": f"Q{n}", "completion": str(n)} for n in numbers]


def picture(number, name=None):
    Image.new("RGB", (4, 4), (number, 0, 0)).save(name := name or f"{number}.png")
    return name


def opened(source, pairs=False, **settings):
    settings = dc.DataSettings(train=source, **settings)
    return dc.open_corpus(settings.train, settings, TOKENIZER, ENCODERS, pairs=pairs)


def sides(source, valid_fraction=0.3, **settings):
    train = opened(source, valid_fraction=valid_fraction, **settings)
    held_out = dc.held_out_of(train)
    held_out.check()
    return train, held_out


def capped(source, count, **settings):
    return dc.held_out_of(opened(source, valid=source, max_valid_samples=count, **settings))


def answers(corpus):
    return [corpus.turns(i)[1] for i in range(len(corpus)) if i not in corpus.index.bad]


def text_of(corpus):
    return "".join(TOKENIZER.decode(corpus.sample(i).tokens[bool(i) :]) for i in range(len(corpus)))


def assert_apart(train, held_out, samples):
    """Each answer opens with the number of its group."""
    trained, held = ({answer.split()[0] for answer in answers(side)} for side in (train, held_out))
    assert trained and held and not trained & held
    assert len(train) + len(held_out) == samples


def test_reordering_growing_and_moving_the_data_moves_no_record_across():
    train, held_out = sides(jsonl(questions(range(600))), 0.1)
    assert sorted(map(int, answers(train) + answers(held_out))) == list(range(600))
    assert 40 < len(held_out) < 80
    records = [each | {"id": place} for place, each in enumerate(questions(random.Random(0).sample(range(900), 900)))]
    jsonl(records[:300], "elsewhere/a.jsonl")
    jsonl(records[300:], "elsewhere/b.jsonl")
    _, grown = sides("elsewhere", 0.1, seq_length=99, chat_template="plain")
    assert {each for each in answers(grown) if int(each) < 600} == set(answers(held_out))
    assert set(answers(held_out)) < set(answers(sides("data.jsonl", 0.2)[1]))


def test_the_hashes_stay_as_stored_runs_have_them():
    assert answers(sides(jsonl(questions(range(20))))[1]) == ["0", "1", "3", "12", "16", "19"]
    for n in range(20):
        Path(f"{n}.png").write_bytes(bytes([n]) * 50_000)
    assert answers(sides(jsonl({"image": f"{n}.png", "caption": str(n)} for n in range(20)))[1]) == [
        "0",
        "1",
        "3",
        "6",
        "7",
        "8",
        "9",
        "11",
        "15",
        "16",
    ]
    Path("long.txt").write_text("".join(f"This is line {n} of a long text.\n" for n in range(1500)))
    assert text_of(sides("long.txt")[1]).count("\n") == 507


def test_duplicates_and_all_answers_to_a_prompt_share_a_side():
    turns = [[{"role": "user", "content": f" Q{n}\n"}, {"role": "assistant", "content": f"{n} too"}] for n in range(40)]
    assert_apart(*sides((jsonl(questions(range(40)) * 2), jsonl(turns, "other.jsonl"))), 120)


def test_pairs_with_one_prompt_share_a_side():
    pairs = [{"prompt": f"Q{n}", "chosen": f"{n} {k}", "rejected": f"no {k}"} for k in range(3) for n in range(30)]
    assert_apart(*sides(jsonl(pairs), pairs=True), 90)


def test_an_image_keeps_all_of_its_records_under_any_name_and_in_any_format():
    records = [{"image": picture(n), "captions": [f"{n} a", f"{n} b"]} for n in range(30)]
    records += [{"image": picture(n, f"copy-{n}.png"), "prompt": "Q", "completion": f"{n} c"} for n in range(30)]
    images = [{"id": n, "file_name": f"{n}.png"} for n in range(30)]
    annotations = [{"image_id": n, "caption": f"{n} {k}"} for k in "de" for n in range(30)]
    Path("coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    with tarfile.open("shard.tar", "w") as shard:
        for n in range(30):
            Path("caption").write_text(f"{n} f")
            shard.add(f"{n}.png", f"s{n}.png")
            shard.add("caption", f"s{n}.txt")
    train, held_out = sides((jsonl(records), "coco.json", "shard.tar"))
    assert_apart(train, held_out, 180)
    assert not held_out.warnings


def test_an_overwritten_image_is_hashed_again():
    source = jsonl({"image": picture(n), "caption": str(n)} for n in range(20))
    train, held_out = map(answers, sides(source))
    shutil.copy(f"{held_out[0]}.png", f"{train[0]}.png")
    assert train[0] in answers(sides(source)[1])


def test_the_parts_of_one_recording_share_a_side():
    for n in range(20):
        soundfile.write(f"{n}.wav", np.full(1600, n / 20), 8000)
    parts = [
        {"audio": f"{n}.wav", "offset": k / 10, "duration": 0.1, "text": f"{n} {k}"} for k in (0, 1) for n in range(20)
    ]
    assert_apart(*sides(jsonl(parts)), 40)


def test_images_in_any_order_share_a_side_and_one_on_both_sides_is_reported():
    def records(step):
        return [{"images": [picture(n), picture(n + 50)][::step], "caption": f"{n} {step}"} for n in range(30)]

    train, held_out = sides(jsonl(records(1) + records(-1)))
    assert_apart(train, held_out, 60)
    assert not held_out.warnings
    _, held_out = sides(jsonl(records(1) + [{"image": f"{n}.png", "caption": "One."} for n in range(30)]))
    assert "of the held-out data are also trained on" in held_out.warnings[0]


@pytest.mark.parametrize("media", ["{}", "{'image': record['image']} if k == 0 else {}"])
def test_what_preprocess_makes_of_one_record_shares_a_side_across_blocks(monkeypatch, media):
    monkeypatch.setattr(builder, "_RECORDS_PER_BLOCK", 4)
    Path("parts.py").write_text(f"""def make(record):
    for k in range(3):
        yield {{"prompt": f"Q{{record['n']}} {{k}}", "completion": f"{{record['n']}} {{k}}"}} | ({media})
""")
    source = dc.Source(path=jsonl({"n": n, "image": picture(n)} for n in range(30)), preprocess="parts.py:make")
    assert_apart(*sides(source), 90)


def test_documents_are_parted_before_they_are_cut_into_windows():
    documents = [f"Document {n} starts.\nIt ends {n}." for n in range(40)]
    Path("texts").mkdir()
    for n, text in enumerate(documents):
        Path(f"texts/{n}.txt").write_text(text + "\n")
    for source in (jsonl({"text": text} for text in documents * 2), "texts"):
        train, held_out = map(text_of, sides(source, seq_length=16))
        assert all((each in train) != (each in held_out) for each in documents)
    assert [each in held_out for each in documents] == [each in text_of(sides("data.jsonl")[1]) for each in documents]


def test_one_long_text_is_parted_into_passages_that_an_edit_elsewhere_does_not_move():
    def lines_by_side(numbers):
        Path("long.txt").write_text(
            "".join(f"[{n}] is a line of this long text, and there are many.\n" for n in numbers)
        )
        texts = map(text_of, sides("long.txt", 0.2))
        return [[int(part.partition("]")[0]) for part in text.split("[")[1:]] for text in texts]

    train, held_out = lines_by_side(range(100, 2100))
    assert sorted(train + held_out) == list(range(100, 2100)) and 100 < len(held_out) < 800
    assert sum(n + 1 not in held_out for n in held_out) < len(held_out) / 10
    _, grown = lines_by_side(range(2200))
    assert [n for n in grown if 300 < n < 1900] == [n for n in held_out if 300 < n < 1900]


def test_synthetic_samples_are_parted_by_their_tokens():
    source = dc.Source(synthetic={"count": 50, "images_per_sample": 1})
    whole, train, held_out = (
        {each.sample(i).tokens.tobytes() for i in range(len(each))}
        for each in (opened(source, seq_length=8), *sides(source, seq_length=8))
    )
    assert train | held_out == whole and not train & held_out


def test_a_token_file_is_refused_with_the_way_out():
    Path("tokens.idx").touch()
    with pytest.raises(dc.DataError, match=r"out of tokens.idx.*another pair in data.valid"):
        sides("tokens")


def test_a_blend_keeps_its_shares_and_its_names():
    sources = (
        dc.Source(path=jsonl(questions(range(20)), "a.jsonl"), weight=3, name="a"),
        dc.Source(path=jsonl(questions(range(20, 80)), "b.jsonl"), weight=1, name="b"),
        dc.Source(path=jsonl(questions([100]), "c.jsonl"), weight=1),
    )
    train, held_out = sides(sources)
    assert [train.source_of(i).name for i in train.sample_ids(0, 0, 100)].count("a") == 60
    assert not held_out.shares
    assert [held_out.source_of(i).name for i in range(len(held_out))] == [
        "a" if int(answer) < 20 else "b" for answer in answers(held_out)
    ]
    assert held_out.warnings == ["c.jsonl has no held-out sample, so no evaluation covers it."]


def test_an_empty_side_is_named():
    source = jsonl({"prompt": "Tell a story.", "completion": str(n)} for n in range(9))
    with pytest.raises(dc.DataError, match=r"holds out none of the 9 sample.*\n.*their prompt"):
        sides(source, 0.001)
    with pytest.raises(dc.DataError, match=r"leaves nothing of data.jsonl to train on"):
        sides(source, 0.999)


def test_a_record_that_is_too_long_keeps_its_side_and_an_unreadable_one_is_among_the_training_samples():
    source = jsonl([{"prompt": f"Q{n}", "completion": "A" * 99 * (n % 2)} for n in range(20)] + [{"what": 1}])
    roomy, tight = (sides(source, on_bad_record="skip", seq_length=length) for length in (200, 50))
    assert list(map(len, roomy)) == list(map(len, tight))
    assert ["line 21" in cause for side in roomy for cause in side.index.bad.values()] == [True]
    assert sum(len(side.index.bad) for side in tight) == 11 and tight[1].index.bad


def test_a_damaged_held_out_index_is_built_again():
    before = answers(held_out := sides(jsonl(questions(range(20))))[1])
    with (held_out._store.folder / "details").open("r+b") as file:
        file.write(b"\0\0\0\0")
    assert answers(sides("data.jsonl")[1]) == before


def test_the_cap_is_spread_and_owes_nothing_to_the_order_or_the_tokens():
    chosen = answers(capped(jsonl(questions(range(400))), 40))
    assert len(chosen) == 40 and {int(answer) // 100 for answer in chosen} == {0, 1, 2, 3}
    assert answers(capped(jsonl(questions(reversed(range(400)))), 40, chat_template="plain")) == chosen[::-1]
    assert set(answers(capped("data.jsonl", 10))) < set(chosen)
    assert len(capped("data.jsonl", 999)) == 400


def test_what_the_cap_cuts_is_not_trained_on():
    train, held_out = sides(jsonl(questions(range(100))))
    same, few = sides("data.jsonl", max_valid_samples=5)
    assert same.fingerprint == train.fingerprint and set(answers(few)) < set(answers(held_out))
    assert (len(few), few.left_out) == (5, len(held_out) - 5)


def test_capped_samples_load_as_they_do_in_the_whole():
    records = [{"images": [picture(n)] * (n % 3), "prompt": "Q", "completion": "A" * n} for n in range(1, 30)]
    Path("text.txt").write_text("".join(f"{n} " for n in range(800)))
    sources = (jsonl({"text": f"Text {n}. " * 9} for n in range(20)), "text.txt", jsonl(records, "chats.jsonl"))
    whole, few = opened(sources, seq_length=80), capped(sources, 30, seq_length=80)
    few.index = pickle.loads(pickle.dumps(few.index))  # As a loader worker gets it.
    ids = [[*map(whole.name_of, range(len(whole)))].index(few.name_of(i)) for i in range(30)]
    assert all(ids for _, ids in few.sources) and ids != list(range(30))
    assert [few.source_of(i) for i in range(30)] == list(map(whole.source_of, ids))
    assert [few.index.items["image"][i] for i in range(30)] == [whole.index.items["image"][i] for i in ids]
    assert few.index.items["image"].count(range(30)) == whole.index.items["image"].count(ids)
    [ours], [theirs] = (
        next(dc.load_steps(corpus, [some], dc.Share(micro_batch_size=30))).micro_batches
        for corpus, some in ((few, list(range(30))), (whole, ids))
    )
    assert torch.equal(ours["input_ids"], theirs["input_ids"])


def test_a_capped_set_is_known_by_the_samples_that_it_keeps():
    def causes(now):
        return now.fingerprint.changes_since(then.fingerprint, now.record_digests, lambda: then.record_digests).causes

    then = capped(jsonl(questions(range(40))), 5)
    cut = next(n for n in range(40) if str(n) not in answers(then))
    assert not causes(capped(jsonl(questions(n for n in range(40) if n != cut), "fewer.jsonl"), 5))
    assert causes(capped(jsonl(questions(n for n in range(40) if str(n) != answers(then)[0]), "other.jsonl"), 5))
    Path("text.txt").write_text("abc " * 99)
    then = capped("text.txt", 5, seq_length=8)
    Path("text.txt").write_text("abd " * 99)
    assert causes(capped("text.txt", 5, seq_length=8))


def test_the_cap_prefers_sound_records_and_reports_the_bad_ones_that_it_cuts():
    source = jsonl([{"what": 1}, *questions(range(4)), {"what": 2}])
    few = capped(source, 4, on_bad_record="skip")
    assert not few.index.bad and "2 bad record(s) are among those" in few.warnings[0]
    assert list(capped(source, 5, on_bad_record="skip").index.bad) == [0]
