"""DPO against TRL's trainer, and in every layout."""

import json
import random

import pytest
import transformers
from commands import call
from harness import assert_bitwise, assert_same, joined, long, make_job, parallel, reference, train
from PIL import Image
from pretrained import causal, stored
from whole_models import GEMMA_TEXT, ragged_job, store_gemma, store_qwen

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import ConfigError

DPO = "objective.type=dpo objective.beta=0.5 objective.sft_weight=0.3"
BITWISE = f"{DPO} numerics=bitwise bitwise.max_cp=2 bitwise.max_tp=2 precision=bf16"
LR = 3e-3
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": {},
    "gemma3_text": GEMMA_TEXT | {"sliding_window": 6},
    "qwen3_5_text": {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 1}
    | {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5, "n_routed_experts": 4, "n_group": 1}
    | {"topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "pad_token_id": None},
    "gpt2": {"n_positions": 128, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0},
}


def words(rng):
    return "".join(rng.choices("abcdef", k=rng.randint(1, 14)))


def as_pairs(path):
    """Gives each of a file's conversations a rejected answer."""
    rng, records = random.Random(0), json.loads(path.read_text())
    for record in records:
        record["chosen"] = record["conversations"].pop()
        record["rejected"] = {"from": "gpt", "value": words(rng) + "!"}
    path.write_text(json.dumps(records))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    path = make_job(tmp_path_factory.mktemp("dpo"), clips=[1, 0, 0])
    for name in ("train.json", "valid.json"):
        as_pairs(path.parent / name)
    return path


def text_job(folder, kind):
    """Each step takes all five pairs."""
    stored(causal(kind, **MODELS[kind]), folder / "model")
    rng = random.Random(1)
    turns = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    pairs = [{key: [{"role": role, "content": words(rng)}] for key, role in turns.items()} for _ in range(5)]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    config = {
        "precision": "fp32",
        "tokenizer": "bytes",
        "model": {"language": {"from_pretrained": "model"}},
        "data": {"train": "pairs.json", "valid": "pairs.json", "seq_length": 64},
        "batch": {"micro_batch_tokens": 128, "global_batch_size": 5},
        "train": {"train_iters": 3},
        "optimizer": {"lr": LR, "lr_decay_style": "constant", "weight_decay": 0, "clip_grad": 0, "adam_beta2": 0.999},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    return folder / "job.yaml"


def trl_run(folder, loss, sft_weight, adapter=None):
    """Returns TRL's logs of three steps and of an evaluation."""
    import datasets
    import peft
    import trl

    arguments = trl.DPOConfig(
        str(folder / "trl"),
        beta=0.5,
        loss_type=[loss, "sft"],
        loss_weights=[1, sft_weight],
        max_steps=3,
        per_device_train_batch_size=5,
        per_device_eval_batch_size=5,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
    )
    model, frozen = (transformers.AutoModelForCausalLM.from_pretrained(folder / "model") for _ in range(2))
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    pairs = datasets.Dataset.from_list(json.loads((folder / "pairs.json").read_text()))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "model")
    trainer = trl.DPOTrainer(model, frozen, arguments, None, pairs, pairs, tokenizer)
    trainer.train()
    return trainer.state.log_history[:3], trainer.evaluate()


def assert_is_trl_s(outcome, steps, evaluation):
    for ours, theirs in zip(outcome.steps, steps, strict=True):
        assert (ours.loss, ours.grad_norm) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=2e-4)
        assert ours.metrics["reward_margin"] == pytest.approx(theirs["rewards/margins"], rel=2e-4, abs=1e-5)
    assert [s.metrics["reward_accuracy"] for s in outcome.steps[1:]] == pytest.approx(
        [s["rewards/accuracies"] for s in steps[1:]]
    )
    assert outcome.evaluations[-1].valid_loss == pytest.approx(evaluation["eval_loss"], rel=2e-4)


@pytest.mark.parametrize(
    ("kind", "loss", "sft_weight"),
    [
        ("llama", "sigmoid", 0.3),
        long("llama", "ipo", 0),
        *(long(kind, "sigmoid", 0.3) for kind in list(MODELS)[1:]),
    ],
)
def test_steps_and_evaluation_are_trl_s(tmp_path, kind, loss, sft_weight):
    job, options = text_job(tmp_path, kind), f"{DPO} objective.loss={loss} objective.sft_weight={sft_weight}"
    options += " model.language.moe_router_bias_update_rate=0" if kind == "deepseek_v3" else ""
    assert_is_trl_s(train(job, options), *run_ranks(trl_run, 1, tmp_path, loss, sft_weight, timeout=300)[0])


@pytest.mark.long
def test_lora_is_trl_s_and_stores_only_the_adapters_twice(tmp_path):
    from mimotrain.pretrain.checkpoints.tensors import TensorReader

    job, options = text_job(tmp_path, "llama"), f"{DPO} model.language.lora.rank=2"
    train(job, f"{options} optimizer.lr=0 train.train_iters=1", output="untrained")
    assert call("export", tmp_path / "untrained", tmp_path / "adapter", "--adapter")[0] == 0
    [theirs] = run_ranks(trl_run, 1, tmp_path, "sigmoid", 0.3, tmp_path / "adapter", timeout=300)
    assert_is_trl_s(train(job, options, output="run"), *theirs)
    reader = TensorReader(tmp_path / "run/checkpoints/step-0000003")
    assert reader.names_of("start") == {name for name in reader.names if "lora" in name}


def separate_losses(job, output):
    """The summed cross-entropy of the chosen and of the rejected answers, each as a conversation of its own."""
    records, found = json.loads((job.parent / "train.json").read_text()), []
    for side in ("chosen", "rejected"):
        alone = [
            {
                "conversations": [*each["conversations"], each[side]],
                "image": each.get("image"),
                "video": each.get("video"),
            }
            for each in records
        ]
        (job.parent / f"{side}.json").write_text(json.dumps(alone))
        [step] = train(job, f"{output} data.train={job.parent}/{side}.json").steps
        found.append(step.loss * step.target_tokens)
    return found


def reporting_log_probs(batches, model):
    from mimotrain.pretrain import get_batch, sample_log_probs

    batch = get_batch(batches)

    def loss_function(losses):
        chosen, rejected = sample_log_probs(losses, batch).sum(0)
        return chosen, len(batch["sample_ids"]), {"chosen": chosen, "rejected": rejected}

    return model(**batch), loss_function


@pytest.mark.parametrize("kind", ["qwen3_vl", long("qwen3_5"), long("gemma3")])
def test_a_shared_prompt_with_images_and_video_gives_each_answer_its_own_log_probability(tmp_path, kind):
    store_gemma(tmp_path / "model") if kind == "gemma3" else store_qwen(tmp_path / "model", kind)
    job, one_step = ragged_job(tmp_path, "model"), "train.train_iters=1 data.valid=null"
    as_pairs(tmp_path / "train.json")
    [step] = train(job, f"{one_step} objective.type=dpo", forward_step=reporting_log_probs).steps
    found = [-4 * step.metrics[side] for side in ("chosen", "rejected")]
    assert found == pytest.approx(separate_losses(job, one_step), rel=1e-5)


@pytest.mark.parametrize(
    ("nproc", "layout", "more"),
    [
        (4, "cp=2 pp=2 zero; image colocated", ""),
        long(2, "fsdp2", ""),
        long(2, "fsdp2", "model.language.lora.rank=2 model.encoders.image.frozen=true"),
        long(4, "tp=2 sp zero full", "model.encoders.image.frozen=true"),
        long(4, "pp=2 vpp=2 selective", "model.language.lora.rank=2 model.encoders.image.frozen=true"),
        long(4, "pp=2; image separate pp=2", "model.encoders.image.frozen=true"),
        long(3, "ep=2; audio separate", "model.language.num_experts=4 model.encoders.audio.frozen=true"),
        long(2, "cp=2", "model.language.architecture=qwen3_5 model.language.linear_attention_freq=2"),
        long(3, "cp=3", "model.language.architecture=mistral model.language.sliding_window=5"),
    ],
)
def test_the_promise_holds(job, nproc, layout, more):
    assert_same(train(job, f"{DPO} {more} {parallel(layout)}", nproc), reference(job, f"{DPO} {more}"))


@pytest.mark.parametrize(
    ("first", "second", "more"),
    [
        ((2, "tp=2 sp"), (2, "zero; image colocated"), ""),
        long((2, "cp=2"), (3, "pp=2; image separate"), "model.language.lora.rank=2 model.encoders.image.frozen=true"),
        long((2, "ep=2"), (2, "pp=2"), "model.language.num_experts=4 model.language.moe_aux_loss_coeff=0.1"),
    ],
)
def test_a_resume_in_another_layout_keeps_the_reference_and_the_bits(job, tmp_path, first, second, more):
    options = f"{BITWISE} {more}"
    before = train(job, f"{options} train.exit_interval=2 {parallel(first[1])}", first[0], output=tmp_path)
    after = train(job, f"{options} {parallel(second[1])}", second[0], output=tmp_path)
    assert_bitwise(joined(before, after), reference(job, options))
    assert before.steps[0].metrics["reward_margin"] == 0 != after.steps[-1].metrics["reward_margin"]
    scores = json.loads(call("eval", tmp_path)[1])
    assert scores["valid_loss"] == after.evaluations[-1].valid_loss
    assert scores["valid_reward_margin"] == after.evaluations[-1].metrics["valid_reward_margin"]


@pytest.mark.long
def test_fsdp_saves_the_reference_and_a_new_stage_has_its_own(job, tmp_path):
    before = train(job, f"{DPO} train.exit_interval=2 {parallel('fsdp2')}", 2, output=tmp_path / "one")
    assert_same(joined(before, train(job, DPO, output=tmp_path / "one")), reference(job, DPO))
    stage = train(job, f"{DPO} checkpoint.pretrained_checkpoint={tmp_path}/one")
    assert stage.steps[0].metrics["reward_margin"] == 0 != stage.steps[1].metrics["reward_margin"]
    assert call("export", tmp_path / "one", tmp_path / "out")[0] == 0
    next((tmp_path / "one/checkpoints/step-0000004/frozen").glob("*.distcp")).write_bytes(b"")
    with pytest.raises(ConfigError, match="holds the model that the run started from"):
        train(job, f"{DPO} train.train_iters=5", output=tmp_path / "one")


def encoded_items(config):
    from mimotrain.mimo_models.modules.megatron_encoder import MegatronEncoder
    from mimotrain.pretrain import pretrain

    counts, encode = [], MegatronEncoder._encode
    MegatronEncoder._encode = lambda self, x, lengths: counts.append(len(lengths)) or encode(self, x, lengths)
    pretrain(config)
    return sum(counts)


@pytest.mark.long
def test_a_frozen_tower_encodes_a_pair_s_images_once(job):
    from harness import RAGGED, configured

    options = "train.train_iters=1 batch.global_batch_size=18 data.valid=null model.encoders.image.frozen=true"
    config = configured(job, f"{DPO} {options} model.encoders.audio.frozen=true")
    assert run_ranks(encoded_items, 1, config) == [3 * sum(RAGGED) + 6]


@pytest.mark.long
def test_named_sources_log_their_own_dpo_loss(job):
    outcome = train(job, [*DPO.split(), f"data.train={{path: {job.parent}/train.json, name: all}}"])
    assert [step.metrics["loss/all"] for step in outcome.steps] == pytest.approx([step.loss for step in outcome.steps])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.beta=0.3", "beta does nothing for type next_token"),
        (f"{DPO} objective.temperature=2", "temperature does nothing for type dpo"),
        (f"{DPO} parallel.data_parallel=megatron_fsdp", "megatron_fsdp cannot run dpo's reference"),
    ],
)
def test_what_cannot_work_is_refused_by_name(job, overrides, message):
    with pytest.raises(ConfigError, match=message):
        train(job, overrides)


@pytest.mark.long
def test_eval_scores_a_dpo_run_on_conversations_under_another_objective(job, tmp_path):
    train(job, f"{DPO} train.train_iters=1", output=tmp_path / "run")
    chats = make_job(tmp_path / "chats", clips=[0])
    status, output = call("eval", tmp_path / "run", "objective=null", f"data.valid={chats.parent}/valid.json")
    expected = call("eval", chats, f"checkpoint.pretrained_checkpoint={tmp_path}/run")[1]
    assert status == 0 and json.loads(output)["valid_loss"] == json.loads(expected)["valid_loss"]


@pytest.mark.long
def test_a_skipped_pair_needs_no_more_positions_than_its_longer_answer(tmp_path):
    job = text_job(tmp_path, "gpt2")
    Image.effect_noise((64, 64), 50).save(image := tmp_path / "cut.png")
    image.write_bytes(image.read_bytes()[:1000])
    pairs = [{"prompt": "a", "chosen": "b" * 90, "rejected": "c" * 90} for _ in range(5)]
    pairs[0]["image"] = image.name
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    tower = "type: clip, num_layers: 2, hidden_size: 16, num_attention_heads: 4, image_size: 8, patch_size: 4"
    options = f"{DPO} data.seq_length=128 data.on_bad_record=skip data.valid=null train.train_iters=1".split()
    [step] = train(job, [*options, f"model.encoders.image={{{tower}}}"]).steps
    assert len(step.bad_records) == 1 and step.target_tokens == 4 * 2 * 91
