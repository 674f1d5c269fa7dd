"""Distillation against a plain loop of transformers', and in every layout."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import call
from harness import assert_bitwise, assert_same, configured, joined, long, make_job, parallel, reference, train
from pretrained import causal, stored
from whole_models import GEMMA_TEXT, ragged_job, store_gemma, store_qwen

from mimotrain.data_collate import load_tokenizer
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError, get_batch, pretrain

LR = 3e-3
WIDE = {"hidden_size": 48, "num_hidden_layers": 3}
TEACHERS = {
    "llama": WIDE | {"vocab_size": 400},
    "qwen3_moe": WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8},
    "gemma3_text": GEMMA_TEXT | {"sliding_window": 6},
    "gpt2": {"n_positions": 128},
}
BITWISE = "numerics=bitwise bitwise.max_cp=2 precision=bf16"
EXPERTS = "model.language.num_experts=4"


def text_job(folder, teacher="llama", **student):
    """Each step takes all five conversations."""
    stored(causal("llama", **student), folder / "student")
    stored(causal(teacher, **TEACHERS[teacher]), folder / "teacher")
    rng = random.Random(1)
    texts = [["".join(rng.choices("abcdef", k=rng.randint(1, 14))) for _ in range(2)] for _ in range(5)]
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in texts]
    (folder / "chats.json").write_text(json.dumps([{"messages": each} for each in turns]))
    config = {
        "output_dir": "run",
        "precision": "fp32",
        "tokenizer": "bytes",
        "model": {"language": {"from_pretrained": "student"}},
        "objective": {"type": "distill", "teacher": "teacher"},
        "data": {"train": "chats.json", "valid": "chats.json", "seq_length": 64},
        "batch": {"micro_batch_tokens": 100, "global_batch_size": 5},
        "train": {"train_iters": 3},
        "optimizer": {"lr": LR, "lr_decay_style": "constant", "weight_decay": 0, "clip_grad": 0, "adam_beta2": 0.999},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    return folder / "job.yaml"


def answer_logits(folder, model):
    """Returns a model's logits at all the answers' tokens, and those tokens."""
    tokenizer, logits, labels = load_tokenizer("bytes"), [], []
    for record in json.loads((folder / "chats.json").read_text()):
        question, answer = record["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
        start = len(tokenizer.encode(prompt))
        ids = torch.tensor(tokenizer.encode(prompt + answer["content"] + tokenizer.eos_token))
        logits.append(model(ids[None]).logits[0, start - 1 : -1])
        labels.append(ids[start:])
    return torch.cat(logits), torch.cat(labels)


def plain_loop(folder, divergence, temperature, sft_weight):
    """Returns the loss, the cross-entropy and the gradient norm of three steps, and of the model after them."""
    student, teacher = (transformers.AutoModelForCausalLM.from_pretrained(folder / n) for n in ("student", "teacher"))
    optimizer, found = torch.optim.AdamW(student.parameters(), LR, weight_decay=0), []
    theirs = answer_logits(folder, teacher)[0].detach()
    for _ in range(4):
        own, labels = answer_logits(folder, student)
        shared = min(own.size(1), theirs.size(1))
        q, p = (F.log_softmax(logits[:, :shared] / temperature, 1) for logits in (own, theirs))
        kl = F.kl_div(*((q, p) if divergence == "forward_kl" else (p, q)), log_target=True, reduction="batchmean")
        loss = temperature**2 * kl + sft_weight * (cross_entropy := F.cross_entropy(own, labels))
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in student.parameters()])
        found.append((loss.item(), cross_entropy.item(), norm.item()))
        optimizer.step()
    return found


@pytest.mark.parametrize(
    ("teacher", "rows", "divergence", "temperature", "sft_weight", "nproc", "layout"),
    [
        ("llama", 263, "forward_kl", 2, 0.3, 1, ""),
        ("llama", 263, "reverse_kl", 0.7, 0, 2, "tp=2"),
        long("llama", 700, "reverse_kl", 1, 0.5, 2, "tp=2 sp"),
        long("qwen3_moe", 300, "forward_kl", 1, 0, 2, "pp=2"),
        long("gemma3_text", 263, "forward_kl", 1, 0, 2, "cp=2"),
    ],
)
def test_steps_and_evaluation_are_a_plain_loop_s(
    tmp_path, teacher, rows, divergence, temperature, sft_weight, nproc, layout
):
    options = f"objective.divergence={divergence} objective.temperature={temperature} objective.sft_weight={sft_weight}"
    outcome = train(text_job(tmp_path, teacher, vocab_size=rows), f"{options} {parallel(layout)}", nproc)
    *steps, after = plain_loop(tmp_path, divergence, temperature, sft_weight)
    for ours, theirs in zip(outcome.steps, steps, strict=True):
        assert (ours.loss, ours.metrics["cross_entropy"], ours.grad_norm) == pytest.approx(theirs, rel=1e-4)
    last = outcome.evaluations[-1]
    assert (last.valid_loss, last.metrics["valid_cross_entropy"]) == pytest.approx(after[:2], rel=1e-4)
    assert f"frozen  teacher from {tmp_path}/teacher" in outcome.summary


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("distill"), clips=[1, 0, 0])


def taught(job, teacher=""):
    """Trains a wider and deeper model with these overrides, and returns the overrides that make it the teacher."""
    sizes = "model.language.hidden_size=48 model.language.num_layers=5 model.encoders.image.hidden_size=24"
    folder = job.parent / "-".join(["teacher", *teacher.split()]).replace("=", "")
    if not folder.exists():
        train(job, f"{sizes} seed=1 train.train_iters=2 data.valid=null {teacher}", output=folder)
    return f"objective.type=distill objective.teacher={folder} objective.temperature=2 objective.sft_weight=0.3"


@pytest.mark.parametrize(
    ("nproc", "layout", "student", "teacher"),
    [
        (4, "cp=2 pp=2 zero; image colocated", "", ""),
        long(2, "fsdp2", "", "model.language.share_embeddings_and_output_weights=false"),
        long(4, "mfsdp ep=2", EXPERTS, EXPERTS),
        long(4, "mfsdp tp=2", "", "model.language.vocab_size=900"),
        long(4, "tp=2 sp zero full", "model.encoders.image.frozen=true", EXPERTS),
        long(4, "pp=2 vpp=2 selective", "model.language.lora.rank=2 model.encoders.image.frozen=true", ""),
        long(4, "pp=2; image separate pp=2", "", "model.language.lora.rank=2"),
        long(3, "ep=2; audio separate", EXPERTS, ""),
        long(2, "ep=2; image colocated tp=2", EXPERTS, "model.language.num_experts=2"),
        long(2, "cp=2", "", "model.language.architecture=qwen3_5 model.language.kv_channels=16"),
    ],
)
def test_the_promise_holds(job, nproc, layout, student, teacher):
    options = f"{taught(job, teacher)} {student}"
    assert_same(train(job, f"{options} {parallel(layout)}", nproc), reference(job, options))


@pytest.mark.parametrize(
    ("first", "second", "student", "teacher"),
    [
        ((2, "tp=2 sp"), (2, "zero; image colocated"), "bitwise.max_tp=2 train.train_iters=3", ""),
        long((2, "cp=2"), (3, "pp=2; image separate"), "model.language.lora.rank=2", ""),
        long((2, "ep=2"), (2, "tp=2 sp"), EXPERTS, "model.language.num_attention_heads=6"),
    ],
)
def test_a_resume_in_another_layout_keeps_the_bits(job, tmp_path, first, second, student, teacher):
    options = f"{taught(job, teacher)} {BITWISE} {student}"
    before = train(job, f"{options} train.exit_interval=2 {parallel(first[1])}", first[0], output=tmp_path)
    after = train(job, f"{options} {parallel(second[1])}", second[0], output=tmp_path)
    assert_bitwise(joined(before, after), reference(job, options))
    assert json.loads(call("eval", tmp_path)[1])["valid_loss"] == after.evaluations[-1].valid_loss


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_a_whole_model_has_nothing_to_learn_from_itself(tmp_path, kind):
    store_gemma(tmp_path / "model") if kind == "gemma3" else store_qwen(tmp_path / "model", kind)
    job, one_step = ragged_job(tmp_path, "model"), "train.train_iters=1 data.valid=null"
    [step] = train(job, f"{one_step} objective.type=distill objective.teacher={tmp_path}/model").steps
    assert abs(step.loss) < 1e-6
    assert step.metrics["cross_entropy"] == pytest.approx(train(job, one_step).steps[0].loss, rel=1e-6)


@pytest.mark.long
def test_a_run_teaches_as_its_export_does_and_the_student_exports(job, tmp_path):
    options = taught(job, "model.language.lora.rank=2")
    assert call("export", configured(job, options).objective.teacher, tmp_path / "teacher")[0] == 0
    outcome = train(job, f"{options} objective.teacher={tmp_path}/teacher", output=tmp_path / "run")
    assert_same(outcome, reference(job, options))
    assert call("export", tmp_path / "run", tmp_path / "student")[0] == call("report", tmp_path / "run")[0] == 0


@pytest.mark.long
def test_a_student_s_added_tokens_need_no_rows_in_the_teacher(tmp_path):
    job, tokenizer = text_job(tmp_path, "qwen3_moe"), load_tokenizer("bytes")
    tokenizer.add_tokens([f"<added {number}>" for number in range(200)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    expected = plain_loop(tmp_path, "forward_kl", 1, 0)[0][0]
    assert train(job, f"tokenizer={tmp_path}/tokenizer").steps[0].loss == pytest.approx(expected, rel=1e-4)
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": "<added 199>", "completion": "a"}]))
    assert train(job, f"tokenizer={tmp_path}/tokenizer").steps[0].loss > 0


def test_a_resume_follows_a_teacher_that_moved_and_refuses_one_that_changed(tmp_path):
    job = text_job(tmp_path)
    train(job, "train.exit_interval=1", output="run")
    moved = f"train.exit_interval=1 objective.teacher={(tmp_path / 'teacher').rename(tmp_path / 'moved')}"
    assert len(train(job, f"{moved} precision=bf16", output="run").steps) == 1
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "moved")
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] += 0.1
    model.save_pretrained(tmp_path / "moved")
    with pytest.raises(ConfigError, match=r"is not the 'teacher' model .* it has changed since"):
        train(job, moved, output="run")
    assert len(train(job, f"{moved} checkpoint.allow_other_objective=true", output="run").steps) == 1


def judged_step(state, batches, model):
    batch = get_batch(batches)

    def loss_function(losses):
        mask = batch["loss_mask"]
        judged = torch.stack([(state.frozen["judge"] * mask).sum(), mask.sum()])
        return (losses * mask).sum(), mask.sum(), {"judged": judged}

    return model(**batch), loss_function


def judged_run(config, source):
    from harness import Outcome

    pretrain(config, judged_step, hooks=[outcome := Outcome()], frozen_models={"judge": source})
    return [step.metrics["judged"] for step in outcome.steps]


@pytest.mark.parametrize(("kind", "nproc", "layout"), [("llama", 2, "pp=2"), long("gpt2", 2, "")])
def test_a_forward_step_reads_the_losses_of_a_named_model_of_either_tier(tmp_path, kind, nproc, layout):
    config = configured(text_job(tmp_path, kind), f"objective=null {parallel(layout)}")
    judge = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "teacher")
    expected = F.cross_entropy(*answer_logits(tmp_path, judge)).item()
    assert run_ranks(judged_run, nproc, config, tmp_path / "teacher")[0] == pytest.approx([expected] * 3, rel=1e-5)


def test_another_tokenizer_is_refused_with_the_first_difference(tmp_path):
    job, path = text_job(tmp_path), tmp_path / "teacher/tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=r"another tokenizer .* is 'b' to it, and 'a' to the student"):
        train(job)


@pytest.mark.parametrize(
    ("teacher", "overrides", "message"),
    [
        ("gpt2", "", "needs a teacher of a native family"),
        ("llama", "model.language.architecture=transformers", "needs a student of a native family"),
        ("llama", "objective.teacher=./absent", "objective.teacher ./absent cannot be used: it does not exist"),
        ("qwen3_moe", "parallel.language.tp=2 --nproc=2", "its experts need parallel.language.sequence_parallel"),
    ],
)
def test_what_cannot_work_is_refused_before_any_rank_starts(tmp_path, teacher, overrides, message):
    code, errors = call("train", text_job(tmp_path, teacher), f"output_dir={tmp_path}/run", *overrides.split())
    assert code and message in errors


@pytest.mark.parametrize(
    ("teacher", "layout", "message"),
    [
        ("model.encoders.image.patch_size=2", "", "its encoder image gives 16 tokens for an image .* student's 4"),
        long("model.encoders.image.pad_to_square=true", "", "its encoder image prepares an image of 64 x 40 otherwise"),
        long("model.language.num_layers=1", "pp=2", "has 1 layer.s. for 2 pipeline stages"),
        long("model.language.num_attention_heads=3 model.language.num_query_groups=3", "tp=2", "tp 2 does not divide"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_with_the_cause(job, teacher, layout, message):
    with pytest.raises(ConfigError, match=message):
        train(job, f"{taught(job, teacher)} {parallel(layout)}", 2 if layout else 1)


PROJECTOR = """
import pathlib, torch
pathlib.Path(__file__).with_suffix(".ran").touch()

class Projector(torch.nn.Linear):
    def __init__(self, *sizes, **named):
        super().__init__(*sizes, *named.values())
"""


@pytest.mark.long
def test_a_teacher_s_code_is_run_only_as_the_student_s_own(job, tmp_path):
    for name in ("theirs", "ours"):
        (tmp_path / f"{name}.py").write_text(PROJECTOR)
    own_class = f"model.encoders.image.projector.type={tmp_path}/{{}}.py:Projector"
    train(job, f"train.train_iters=1 seed=1 {own_class.format('theirs')}", output=tmp_path / "teacher")
    assert call("export", tmp_path / "teacher", tmp_path / "export", "--trust-code")[0] == 0
    (tmp_path / "theirs.py").write_text("raise SystemExit('it was run')")
    for ran in list(tmp_path.rglob("*.ran")):
        ran.unlink()
    for teacher in ("teacher", "export"):
        options = f"train.train_iters=1 objective.type=distill objective.teacher={tmp_path / teacher}"
        with pytest.raises(ConfigError, match=r"code that is not run unasked: model\.encoders\.image\.projector"):
            train(job, options)
        assert train(job, f"{options} {own_class.format('ours')}").steps[0].loss > 0
    assert [path.name for path in tmp_path.rglob("*.ran")] == ["ours.ran"]


def estimate(job, overrides=""):
    code, output = call("plan", job, "--json", *overrides.split())
    assert code == 0, output
    return json.loads(output)["estimate"]


def test_a_plan_counts_the_teacher_s_weights_and_no_state_for_them(tmp_path):
    job = text_job(tmp_path, vocab_size=512)
    stored(teacher := causal("llama", **WIDE, vocab_size=512), tmp_path / "teacher")
    alone, taught = estimate(job, "objective=null"), estimate(job)
    more = {part: size - alone["bytes_per_rank"][part] for part, size in taught["bytes_per_rank"].items()}
    assert (more["parameters"], more["gradients"], more["optimizer"]) == (4 * teacher.num_parameters(), 0, 0)
    assert more["activations"] >= 5 * 64 * 48 * 4  # Its hidden states of a whole step.
    assert taught["step_s"] > 1.5 * alone["step_s"]


@pytest.mark.parametrize("more", ["", "model.language.lora.rank=2"])
def test_a_plan_counts_dpo_s_reference_and_both_answers(tmp_path, more):
    job, plain = text_job(tmp_path), f"objective=null {more}"
    pairs, doubled = estimate(job, f"{plain} objective.type=dpo"), estimate(job, f"{plain} data.seq_length=128")
    memory = doubled["bytes_per_rank"]
    assert pairs["bytes_per_rank"] == memory | {"parameters": memory["parameters"] + memory["gradients"]}
    assert 1.25 < pairs["step_s"] / doubled["step_s"] < 1.6


def test_suggested_layouts_divide_the_teacher_too(tmp_path):
    job, arguments = text_job(tmp_path), ["--suggest", "--json", "--nproc=2", "--sample-tokens=64"]
    stored(causal("llama", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1), tmp_path / "teacher")

    def splits(*overrides):
        found = json.loads(call("plan", job, *overrides, *arguments)[1])["suggestions"]
        return {(each["layout"]["tp"], each["layout"]["pp"]) for each in found}

    assert splits("objective=null") == {(1, 1), (2, 1), (1, 2)}
    assert splits() == {(1, 1)}


@pytest.mark.long
def test_a_teacher_that_allows_more_slices_keeps_its_bits_when_max_tp_is_spelt_out(tmp_path):
    job, bitwise = text_job(tmp_path, num_attention_heads=2, num_key_value_heads=2), "numerics=bitwise"
    stored(causal("llama", hidden_size=64, num_attention_heads=8, num_key_value_heads=8), tmp_path / "teacher")
    outcome = train(job, bitwise, output="run")
    assert json.loads(call("eval", tmp_path / "run")[1])["valid_loss"] == outcome.evaluations[-1].valid_loss
    assert_bitwise(train(job, f"{bitwise} bitwise.max_tp=2"), outcome)


def test_a_forward_step_does_not_leave_the_config_s_teacher_idle(tmp_path):
    with pytest.raises(ConfigError, match=r"objective\.teacher does nothing"):
        train(text_job(tmp_path), forward_step=judged_step)
