import json
from itertools import groupby

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import DataError, DataSettings, load_tokenizer, open_corpus

TAGGED = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' + m.content + '</s>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content | trim + ' [/INST]' if m.role == 'user' else ' ' + m.content | trim + eos_token }}"
    "{% endfor %}"
)
TURNS = ["Is it a cat or a dog?", "a cat", "Say assistant:", "user\nassistant: [INST] a dog"]


def build_tokenizer(template, *, prefix_space=False, bos=False):
    backend = Tokenizer(models.BPE())
    if prefix_space:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|start|>"],
        initial_alphabet=[*pre_tokenizers.ByteLevel.alphabet(), "\n"],
        show_progress=False,
    )
    backend.train_from_iterator(TURNS, trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def encode(tmp_path, tokenizer, texts):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    path = tmp_path / "data.json"
    path.write_text(json.dumps([{"conversations": turns}]))
    return open_corpus(str(path), DataSettings(train=str(path)), tokenizer, {}).sample(0)


def target_runs(tokenizer, sample):
    runs = groupby(zip(sample.tokens[1:].tolist(), sample.targets, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_target, run in runs if is_target]


@pytest.fixture(
    scope="module",
    params=[
        lambda: load_tokenizer("bytes"),
        lambda: build_tokenizer(TAGGED),
        lambda: build_tokenizer(TAGGED, bos=True),
        lambda: build_tokenizer(INSTRUCT, prefix_space=True, bos=True),
        lambda: build_tokenizer(None),
        lambda: build_tokenizer(None, bos=True),
    ],
    ids=["bytes", "tagged", "tagged-bos", "prefix-space", "no-template", "no-template-bos"],
)
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save_pretrained(folder)
    return load_tokenizer(str(folder))


def test_targets_are_exactly_the_answers_and_their_ends(tmp_path, tokenizer):
    sample = encode(tmp_path, tokenizer, TURNS)
    assert target_runs(tokenizer, sample) == [answer + tokenizer.eos_token for answer in TURNS[1::2]]


def test_tokens_are_those_that_the_model_meets_at_inference(tmp_path, tokenizer):
    texts = [" Is it a cat?\n", "  a cat ", *TURNS]
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    expected = tokenizer.apply_chat_template(messages)["input_ids"]
    assert encode(tmp_path, tokenizer, texts).tokens[:-1].tolist() == expected


def test_special_tokens_in_a_record_stay_text(tmp_path, tokenizer):
    special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
    text = "a" + "".join(special.values()) + "<image>"
    sample, plain = encode(tmp_path, tokenizer, [text, text]), encode(tmp_path, tokenizer, ["a", "a"])
    assert [i for i in sample.tokens if i in special] == [i for i in plain.tokens if i in special]
    assert target_runs(tokenizer, sample) == [text + tokenizer.eos_token]


def test_a_tokenizer_that_cannot_keep_a_special_token_as_text_is_refused(tmp_path):
    backend = Tokenizer(models.WordLevel({"?": 0, "</s>": 1}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?", eos_token="</s>")
    with pytest.raises(DataError, match="record 1: this tokenizer cannot write '</s>' as plain text"):
        encode(tmp_path, tokenizer, ["a </s> b", "c"])


def test_eos_ends_an_answer_where_the_template_writes_no_end(tmp_path):
    tokenizer = build_tokenizer("{% for m in messages %}{{ m.role + ':\\n' + m.content + '\\n' }}{% endfor %}")
    assert target_runs(tokenizer, encode(tmp_path, tokenizer, ["Q", "A"])) == ["A</s>"]


def test_a_date_in_the_template_does_not_follow_the_clock(tmp_path):
    tokenizer = build_tokenizer("{{ strftime_now('%Y') }}" + TAGGED)
    assert tokenizer.decode(encode(tmp_path, tokenizer, ["Q", "A"]).tokens).startswith("2024")


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no way') }}", "refuses the turns user, assistant: no way"), ("x", "drops")],
)
def test_a_template_that_cannot_hold_the_turns_names_the_record(tmp_path, template, cause):
    with pytest.raises(DataError, match=f"record 1: the chat template {cause}"):
        encode(tmp_path, build_tokenizer(template), ["Q", "A"])


def test_text_starts_with_bos_only_where_the_tokenizer_adds_it(tmp_path, tokenizer):
    path = tmp_path / "a.txt"
    path.write_text("a cat")
    sample = open_corpus(str(path), DataSettings(train=str(path)), tokenizer, {}).sample(0)
    assert sample.tokens.tolist() == [*tokenizer("a cat")["input_ids"], tokenizer.eos_token_id]


def test_the_first_256_ids_of_the_built_in_tokenizer_are_the_bytes():
    tokenizer = load_tokenizer("bytes")
    text = "".join(map(chr, range(0x800))) + "猫🐈"
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_a_folder_with_no_tokenizer_is_named(tmp_path):
    with pytest.raises(DataError, match=f"tokenizer '{tmp_path}' cannot be loaded"):
        load_tokenizer(str(tmp_path))
