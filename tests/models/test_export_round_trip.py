"""An export is the trained model: to mimotrain itself, to its processor, and in what its card says."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from commands import call
from exports import CASES, SHORT, exported, model, tower, with_model, write_job
from harness import configured, long, train
from PIL import Image
from pretrained import causal, stored
from read_exports import card_code
from safetensors.torch import load_file
from whole_models import QWEN_TOKENS

from mimotrain.data_collate import end_of_turn_ids, load_tokenizer
from mimotrain.mimo_models import Preprocessor
from mimotrain.mimo_models.families.llava import Llava
from mimotrain.mimo_models.huggingface.typed_parts import processor_template
from mimotrain.pretrain import ConfigError, load_config
from mimotrain.pretrain.inference.model_card import model_card
from mimotrain.pretrain.records import Progress

BY_DEFAULT = ["mixtral", "llava", "qwen3_vl_moe"]


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.mark.parametrize("case", [case if case in BY_DEFAULT else long(case) for case in CASES])
def test_an_export_imports_again_with_the_same_loss(case, root):
    folder, loss, notes = exported(case, root)
    assert "departs from training" not in notes and "not checked" not in notes
    out = folder / "out"
    forms = [{"from_pretrained": str(out)}]
    if (out / "language").exists():
        encoders = {each.name: {"from_pretrained": str(each)} for each in out.iterdir() if each.is_dir()}
        forms.append({"language": encoders.pop("language"), "encoders": encoders})
    for settings in forms:
        again = train(with_model(folder / "job.yaml", settings), [*SHORT, "optimizer.lr=0"])
        assert again.evaluations[-1].valid_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.long
def test_an_adapter_imports_again_with_the_same_loss(root, tmp_path):
    folder, loss, _ = exported("merged lora", root)
    assert call("export", folder / "run", tmp_path / "out", "--adapter")[0] == 0
    job = with_model(folder / "job.yaml", {"language": {"from_pretrained": str(tmp_path / "out")}})
    assert train(job, [*SHORT, "optimizer.lr=0"]).evaluations[-1].valid_loss == pytest.approx(loss, rel=1e-5)


def test_keys_and_weights_have_their_published_form(root):
    experts, llava = (exported(case, root)[0] / "out" for case in ("qwen3_vl_moe", "llava"))
    text = json.loads((experts / "config.json").read_text())["text_config"]
    assert text["num_experts"] == 4 and "num_local_experts" not in text
    stack = load_file(experts / "model.safetensors")["model.language_model.layers.0.mlp.experts.gate_up_proj"]
    assert stack.shape == (4, 32, 2 * 24)
    assert "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight" in load_file(llava / "model.safetensors")


@pytest.mark.long
def test_a_class_that_cannot_go_along_leaves_the_modules_folders(tmp_path):
    source = "import torch\nfrom mimotrain.pretrain import Hook\nclass Mine(torch.nn.Linear, Hook): pass\n"
    (tmp_path / "mine.py").write_text(source)
    job, settings = write_job(tmp_path, ["image"]), model(encoders=tower("clip", projector={"type": "mine.py:Mine"}))
    train(with_model(job, settings), [*SHORT, "data.valid=null"], output="run")
    status, notes = call("export", tmp_path / "run", tmp_path / "out")
    assert status == 0 and "not one model, because mine.py does not define Mine, or that needs mimotrain" in notes
    with pytest.raises(ConfigError, match="Name each in its module's from_pretrained: language, image"):
        configured(with_model(job, {"from_pretrained": str(tmp_path / "out")}))


def test_a_qwen2_moe_with_a_shared_expert_is_not_native(tmp_path):
    transformers.Qwen2MoeConfig().save_pretrained(tmp_path)
    language = load_config("text", [f"model.from_pretrained={tmp_path}"]).model.language
    assert language.architecture == "transformers" and "shared_expert_intermediate_size 5632" in language.family.tier[0]


def test_a_tower_s_config_cannot_name_code(tmp_path):
    projector = {"type": "mine.py:Projector", "pool": 1, "bias": True}
    transformers.CLIPVisionConfig(mimotrain={"projector": projector}).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"mimotrain\.projector\.type"):
        load_config("digits", [f"model.encoders.image.from_pretrained={tmp_path}"])


def template(media_part):
    return (
        "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}" + media_part + "{% endif %}"
        "{% endfor %}{% endif %}<|eos|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


@pytest.mark.parametrize(
    ("source", "gap", "is_kept"),
    [
        (template("<|vision_start|>{{ '<|' + part.type + '_pad|>' }}<|vision_end|>"), "", True),
        (template("Picture: <|vision_start|><|image_pad|><|vision_end|>"), "", False),
        (template("<{{ part.type }}>"), "", False),
        ("{# <|image_pad|> #}{% for m in messages %}{{ m.role }}:{{ m.content }}<|eos|>{% endfor %}", "\n", False),
    ],
    ids=["from pieces", "with a label", "markers", "strings alone"],
)
def test_a_template_is_judged_by_what_it_writes(source, gap, is_kept):
    tokenizer, (start, end, image, _) = load_tokenizer("bytes"), QWEN_TOKENS
    tokenizer.chat_template = source
    found = processor_template(tokenizer, {"image": start + image + end})
    assert (found == source) == is_kept
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q"}]}]
    written = tokenizer.apply_chat_template(messages, chat_template=found, tokenize=False)
    assert written == f"user:{start}{image}{end}{gap}Q<|eos|>"


def test_the_plain_template_writes_a_family_s_own_tokens_for_an_image():
    tokenizer, image = load_tokenizer("bytes", "plain"), "<|vision_start|><|image_pad|><|vision_end|>"
    question = [{"type": "text", "text": "Q"}, {"type": "image"}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "A cat."}]
    for _ in ("the export", "that of a run which started from it"):
        tokenizer.chat_template = processor_template(tokenizer, {"image": image})
        assert tokenizer.apply_chat_template(messages, tokenize=False) == f"{image}A cat.\n"
        assert ord("\n") in end_of_turn_ids(tokenizer)  # It is still known for the plain one.


def test_a_llava_s_processor_has_its_model_s_image_token_whichever_the_tokenizer_names():
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    tokenizer.image_token = "<|image_pad|>"
    parts = Llava.export_parts(transformers.LlamaConfig(), load_config("digits").model.encoders["image"], tokenizer)
    assert parts.processor.image_token == "<image>"
    assert parts.processor.image_token_id == parts.config.image_token_id


def test_a_processor_that_cannot_agree_is_named_in_the_output_and_the_card(tmp_path):
    job = with_model(write_job(tmp_path, ["image"]), model(encoders=tower("clip")))
    dated = "{{ strftime_now('%Y') }}" + load_tokenizer("bytes").chat_template  # Training keeps to one date.
    config = [*SHORT, "data.valid=null"]
    job.write_text(job.read_text().replace("data: {", f"data: {{chat_template: {json.dumps(dated)}, "))
    train(job, config, output="run")
    status, notes = call("export", tmp_path / "run", tmp_path / "out")
    assert status == 0
    for text in (notes, (tmp_path / "out/README.md").read_text()):
        assert re.search("processor departs from training .* where training wrote '2?4", text)


@pytest.mark.parametrize("case", [case if case in BY_DEFAULT else long(case) for case in CASES])
def test_the_card_s_code_runs_as_written(case, root, monkeypatch):
    monkeypatch.chdir(out := exported(case, root)[0] / "out")
    exec(card_code(out), names := {})
    assert names["tokens"].size(1) > names["inputs"]["input_ids"].size(1)


@pytest.mark.parametrize("case", ["llava", "qwen3_vl_moe", long("smolvlm")])
def test_the_card_s_code_gives_the_pixels_of_training(case, root, tmp_path):
    folder, _, notes = exported(case, root)
    exec(card_code(folder / "out", str(folder / "out")), names := {})
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 4), dtype=np.uint8)).save(tmp_path / "a.png")
    picture = names["load_image"](tmp_path / "a.png")
    trained = Preprocessor(configured(folder / "job-1.yaml").model.encoders["image"])
    pixels = names["processor"].image_processor(picture, return_tensors="pt")["pixel_values"]
    assert torch.equal(pixels.flatten(), trained.prepare_units(picture)["pixel_values"].flatten())
    card = (folder / "out" / "README.md").read_text()
    assert ('backend="pil"' in notes) == (case == "llava") and "black" not in card


def test_names_are_inert_in_the_card():
    note = "<script>\x1b[2J\n# [a](b) `c` *d* _e_ f_g www.h.example &amp;"
    line = r"- &lt;script&gt;\\x1b\[2J\\n\# \[a\](b) \`c\` \*d\* \_e\_ f_g www\.h.example &amp;amp;"
    assert line in model_card(load_config("text"), Progress(), [note]).splitlines()


@pytest.mark.parametrize("pretrained", [True, long(False)])
def test_an_adapter_s_card_holds_no_local_path(tmp_path, pretrained):
    settings = model(lora={"rank": 2})
    if pretrained:
        stored(causal("llama"), tmp_path / "my <b>models")
        settings = {"language": {"from_pretrained": str(tmp_path / "my <b>models"), "lora": {"rank": 2}}}
    train(with_model(write_job(tmp_path, []), settings), [*SHORT, "data.valid=null"], output="run")
    out = tmp_path / "<script>\x1b[2J"
    status, notes = call("export", tmp_path / "run", out, "--adapter")
    assert status == 0 and f"LlamaForCausalLM in {tmp_path}" in notes
    card = (out / "README.md").read_text()
    assert not any(each in card for each in (tmp_path.name, "<", "\x1b"))
    exec(card_code(out, str(out)), names := {})
    assert type(names["model"]).__name__ == "PeftModelForCausalLM"
