"""Tiny runs on real ranks, and ways to compare them."""

import hashlib
import json
import math
import os
import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from filelock import FileLock
from PIL import Image

from mimotrain.mimo_models import expert_biases
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, default_forward_step, load_config, pretrain

TOLERANCE = 1e-4
RAGGED = [0, 2, 1, 3, 0, 1]

AUDIO = """audio: {type: whisper, num_layers: 2, hidden_size: 16, num_attention_heads: 4, num_mel_bins: 16,
            max_source_positions: 8, init_method_std: 0.1}"""
CONFIG = """
output_dir: {folder}/run
precision: fp32
model:
  language: {{num_layers: 4, hidden_size: 32, num_attention_heads: 4, num_query_groups: 2, ffn_hidden_size: 48,
             init_method_std: 0.1}}
  encoders:
    image: {{type: clip, num_layers: 2, hidden_size: 16, num_attention_heads: 4, image_size: 8, patch_size: 4,
            init_method_std: 0.1}}
    {audio}
data: {{train: {folder}/train.json, valid: {folder}/valid.json, seq_length: 128}}
batch: {{micro_batch_size: 1, global_batch_size: 8}}
train: {{train_iters: 4}}
optimizer: {{lr: 3e-3, lr_decay_style: constant}}
"""


def long(*values):
    """A case for `parametrize` that only `pytest -m long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def conversation(question, answer, **media):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **media}


def write_records(path, images, clips, seed=0):
    """Conversations of uneven length; `images` and `clips` give each one's number of media items."""
    rng, pixels = random.Random(seed), np.random.default_rng(seed)

    def text():
        return "".join(rng.choices("abcdef ", k=rng.randint(0, 20))) + "."

    records = []
    for number, count in enumerate(images):
        names = [f"{path.stem}-{number}-{index}.png" for index in range(count)]
        for name in names:
            Image.fromarray(pixels.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(path.parent / name)
        sounds = [f"{path.stem}-{number}-{index}.wav" for index in range(clips[number % len(clips)])]
        for name in sounds:
            soundfile.write(path.parent / name, pixels.uniform(-0.5, 0.5, rng.randint(50, 1200)), 8000)
        question = "<audio>" * len(sounds) + text() + "<image>" * count
        records.append(conversation(question, text(), image=names, audio=sounds))
    path.write_text(json.dumps(records))


def make_job(folder, images=RAGGED * 3, clips=None):
    """Writes data and a config, and returns the config's path. With `clips`, the model also has an audio encoder."""
    folder.mkdir(parents=True, exist_ok=True)
    write_records(folder / "train.json", images, clips or [0])
    write_records(folder / "valid.json", [*images[:6], *images[:5]], clips or [0], seed=1)
    (folder / "job.yaml").write_text(CONFIG.format(folder=folder, audio=AUDIO if clips else ""))
    return folder / "job.yaml"


@dataclass
class Outcome(Hook):
    steps: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)
    grads: list = field(default_factory=list)
    """For each step, the gradients by logical name."""
    weights: dict = field(default_factory=dict)
    """At the end, by logical name."""
    moments: dict = field(default_factory=dict)
    summary: tuple = ()

    def before_run(self, info):
        self.summary = info.summary

    def after_step(self, record):
        self.steps.append(record)

    def after_evaluation(self, record):
        self.evaluations.append(record)


def logical(run, values_of):
    """This rank's share of every logical tensor. Summed over the ranks, they are whole."""
    tensors = {}
    for name, shards in run.optimizer.shards.items():
        for shard in shards:
            if not shard.primary or (values := values_of(shard)) is None:
                continue
            local = torch.zeros(shard.shape)
            local.view(-1)[shard.start : shard.start + len(values)] = values.cpu()
            for piece in run.modules[name].unwrapped[shard.chunk].pieces[shard.name]:
                tensors.setdefault(piece.name, torch.zeros(piece.shape))[piece.box] += local[piece.rows]
    return tensors


def train_on_rank(config, forward_step=default_forward_step, groups=None):
    from mimotrain.pretrain.training import loop

    outcome, runs, set_up = Outcome(), [], loop.set_up

    class Gradients(Hook):
        def after_step(self, record):
            outcome.grads.append(logical(runs[0], lambda shard: shard.grad))

    def remembered(*args):
        runs.append(set_up(*args))
        return runs[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "set_up", remembered)
        pretrain(config, forward_step, groups=groups, hooks=[outcome, Gradients()])
    outcome.weights = logical(runs[0], lambda shard: shard.weight)
    for module in runs[0].modules.values():
        if module.groups.tp.rank() == module.groups.dp_cp.rank() == 0:
            outcome.weights |= {name: bias.cpu() for name, bias in expert_biases(module.unwrapped).items()}
    for kind in ("exp_avg", "exp_avg_sq", "momentum"):
        found = logical(runs[0], lambda shard, kind=kind: runs[0].optimizer.moments(shard).get(kind))
        outcome.moments |= {f"{kind}/{name}": values for name, values in found.items()}
    return outcome


def merged(outcomes):
    def total(shares):
        names = {name for share in shares for name in share}
        return {name: sum(share[name] for share in shares if name in share) for name in sorted(names)}

    first = outcomes[0]
    for other in outcomes[1:]:
        assert [repr((s.loss, s.grad_norm)) for s in other.steps] == [repr((s.loss, s.grad_norm)) for s in first.steps]
    grads = [total(step) for step in zip(*(outcome.grads for outcome in outcomes), strict=True)]
    weights, moments = (total([getattr(outcome, key) for outcome in outcomes]) for key in ("weights", "moments"))
    return Outcome(first.steps, first.evaluations, grads, weights, moments, first.summary)


def configured(job, overrides="", output=None):
    """The job's config. Unless `output` names one, it gets a new folder, and saves no checkpoint."""
    folder = Path(job).parent
    saves = output is not None
    output = output or f"run-{random.SystemRandom().getrandbits(48)}"
    overrides = overrides.split() if isinstance(overrides, str) else overrides
    return load_config(str(job), [f"output_dir={folder / output}", f"checkpoint.save={saves}", *overrides])


def train(job, overrides="", nproc=1, forward_step=default_forward_step, output=None, backend="gloo"):
    config = configured(job, overrides, output)
    timeout = 300 if config.performance.compile else 120
    # torch keeps compiled code, and the device meshes of the FSDPs, for as long as the process lives.
    reuse = backend == "gloo" and not (config.performance.compile or config.parallel.uses_fsdp)
    return merged(run_ranks(train_on_rank, nproc, config, forward_step, backend=backend, timeout=timeout, reuse=reuse))


def scores(evaluation):
    """The accuracy and the examples, without their folder: a shared reference may have read a copy of the files."""
    examples = [(Path(each.record).name, each.prompt, each.expected, each.answer) for each in evaluation.examples]
    return evaluation.valid_accuracy, examples


def deviations(actual, expected):
    """How far, relatively, each loss, norm, gradient and final weight is from the reference's."""
    found = {}

    def note(name, difference, scale):
        deviation = float(abs(difference) / scale if difference else 0)
        found[name] = math.inf if math.isnan(deviation) else deviation

    for ours, theirs in zip(actual.steps, expected.steps, strict=True):
        assert (ours.sample_ids, ours.target_tokens, ours.lr) == (theirs.sample_ids, theirs.target_tokens, theirs.lr)
        for key in ("loss", "grad_norm", "params_norm"):
            mine, right = getattr(ours, key) or 0, getattr(theirs, key) or 0
            note(f"{key} at step {ours.step}", mine - right, right)
    for ours, theirs in zip(actual.evaluations, expected.evaluations, strict=True):
        assert scores(ours) == scores(theirs)
        note(f"valid_loss at step {ours.step}", ours.valid_loss - theirs.valid_loss, theirs.valid_loss)
    peaks, undetermined = {}, {}
    for step, ours, theirs in zip(actual.steps, actual.grads, expected.grads, strict=True):
        assert ours.keys() == theirs.keys()
        # Some gradients, such as a key bias's, are zero but for rounding.
        floor = 1e-2 * max((float(grad.norm()) for grad in theirs.values()), default=0)
        for name, grad in theirs.items():
            scale = max(grad.norm(), floor)
            note(f"gradient of {name} at step {step.step}", (ours[name] - grad).norm(), scale)
            # Adam divides each element by its own past size, so one that has held only rounding errors moves as far as
            # any other, in a direction that they decide. Those are the elements below the error that is allowed here.
            peak = peaks[name] = torch.maximum(grad.abs(), ours[name].abs()).clamp(min=peaks.get(name, 0))
            noise = (peak > 0) & (peak < TOLERANCE * scale / math.sqrt(grad.numel()))
            undetermined[name] = noise | undetermined.get(name, False)
    assert actual.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        difference = (actual.weights[name] - weight).masked_fill(undetermined.get(name, torch.tensor(False)), 0)
        note(f"final {name}", difference.norm(), weight.norm())
    return found


def joined(*parts):
    """The outcome of a run that was stopped and resumed."""
    steps, evaluations, grads = (
        [x for part in parts for x in getattr(part, k)] for k in ("steps", "evaluations", "grads")
    )
    return Outcome(steps, evaluations, grads, parts[-1].weights, parts[-1].moments)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.weights | actual.moments, expected.weights | expected.moments, rtol=0, atol=0)


def assert_bitwise(actual, expected):
    """Asserts that the weights, the moments, and all that is logged apart from speed, are identical."""

    def logged(outcome):
        steps = [(step.loss, step.grad_norm, step.params_norm, step.skipped) for step in outcome.steps]
        balancing = [step.metrics.get("load_balancing_loss") for step in outcome.steps]
        return steps, balancing, [(each.valid_loss, scores(each)) for each in outcome.evaluations]

    assert_identical(actual, expected)
    assert logged(actual) == logged(expected)
    assert actual.steps[-1].weights_hash == expected.steps[-1].weights_hash is not None


def metric(folder, key):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def assert_same(actual, expected):
    """Asserts the promise: losses, norms, gradients and final weights are within TOLERANCE of the reference's."""
    beyond = {name: value for name, value in deviations(actual, expected).items() if value > TOLERANCE}
    assert not beyond, list(beyond.items())[:5]


def reference(job, overrides="", micro_batch_size=4):
    """One process's outcome, by default with other micro-batches than the layouts use.

    A test session trains it once for all its workers, and for all jobs with the same files and settings.
    """
    overrides = f"{overrides} batch.micro_batch_size={micro_batch_size}"
    if not (cache := os.environ.get("MIMOTRAIN_TEST_CACHE")):
        return train(job, overrides)
    config = configured(job, overrides)
    settings = config.model_dump_json(exclude={"output_dir"}).replace(str(job.parent), "")
    sources = (module.from_pretrained for module in (config.model.language, *config.model.encoders.values()))
    folders = [job.parent, *(Path(source) for source in sources if source and Path(source).is_dir())]
    paths = [path for folder in folders for path in sorted(folder.iterdir()) if path.is_file() and path != job]
    files = [(path.name, path.read_bytes()) for path in paths]
    stored = Path(cache, f"reference-{hashlib.sha256(repr((settings, files)).encode()).hexdigest()}")
    with FileLock(f"{stored}.lock"):
        if not stored.exists():
            torch.save(train(job, overrides), stored)
    return torch.load(stored, weights_only=False)


SHORT = {
    "sp": "language.sequence_parallel=true",
    "dp_last": "use_tp_pp_dp_mapping=true",
    "zero": "data_parallel=distributed_optimizer",
    "fsdp2": "data_parallel=torch_fsdp2",
    "mfsdp": "data_parallel=megatron_fsdp",
    "ag": "create_all_gather_group=true",
    "2_instances": "num_distributed_optimizer_instances=2",
    "no_overlap": "overlap_grad_reduce=false",
    "full": "recompute_granularity=full",
    "selective": "recompute_granularity=selective",
}


def parallel(layout):
    """Overrides for a layout written as in "tp=2 sp; image separate dp=3"."""
    language, *encoders = (part.split() for part in layout.split(";"))
    keys = [SHORT.get(word, f"language.{word}") for word in language]
    for name, placement, *sizes in encoders:
        keys += [f"encoders.{name}.{word}" for word in (f"placement={placement}", *sizes)]
    return " ".join(f"parallel.{key}" for key in keys)
