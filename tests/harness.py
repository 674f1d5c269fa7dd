"""Tiny runs on real ranks, and ways to compare them."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, default_forward_step, load_config, pretrain

TOLERANCE = 1e-4
RAGGED = [0, 2, 1, 3, 0, 1]

CONFIG = """
output_dir: {folder}/run
precision: fp32
model:
  language: {{num_layers: 4, hidden_size: 32, num_attention_heads: 4, num_query_groups: 2, ffn_hidden_size: 48,
             init_method_std: 0.1}}
  encoders:
    image: {{type: clip, num_layers: 2, hidden_size: 16, num_attention_heads: 4, image_size: 8, patch_size: 4,
            init_method_std: 0.1}}
data: {{train: {folder}/train.json, valid: {folder}/valid.json, seq_length: 128}}
batch: {{micro_batch_size: 1, global_batch_size: 8}}
train: {{train_iters: 4}}
optimizer: {{lr: 3e-3, lr_decay_style: constant}}
"""


def conversation(question, answer, **media):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **media}


def write_records(path, images, seed=0):
    """Conversations of uneven length; `images` gives each one's number of images."""
    rng, pixels = random.Random(seed), np.random.default_rng(seed)

    def text():
        return "".join(rng.choices("abcdef ", k=rng.randint(0, 20))) + "."

    records = []
    for number, count in enumerate(images):
        names = [f"{path.stem}-{number}-{index}.png" for index in range(count)]
        for name in names:
            Image.fromarray(pixels.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(path.parent / name)
        records.append(conversation(text() + "<image>" * count, text(), image=names))
    path.write_text(json.dumps(records))


def make_job(folder, images=RAGGED * 3):
    """Writes data and a config, and returns the config's path."""
    folder.mkdir(parents=True, exist_ok=True)
    write_records(folder / "train.json", images)
    write_records(folder / "valid.json", [*images[:6], *images[:5]], seed=1)
    (folder / "job.yaml").write_text(CONFIG.format(folder=folder))
    return folder / "job.yaml"


@dataclass
class Outcome(Hook):
    steps: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)
    grads: list = field(default_factory=list)
    """For each step, the gradients by logical name."""
    weights: dict = field(default_factory=dict)
    """At the end, by logical name."""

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
    from mimotrain.pretrain import loop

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
    return outcome


def merged(outcomes):
    def total(shares):
        names = {name for share in shares for name in share}
        return {name: sum(share[name] for share in shares if name in share) for name in sorted(names)}

    first = outcomes[0]
    for other in outcomes[1:]:
        assert [(s.loss, s.grad_norm) for s in other.steps] == [(s.loss, s.grad_norm) for s in first.steps]
    grads = [total(step) for step in zip(*(outcome.grads for outcome in outcomes), strict=True)]
    return Outcome(first.steps, first.evaluations, grads, total([outcome.weights for outcome in outcomes]))


def configured(job, overrides="", output=None):
    """The job's config. Unless `output` names one, it gets a new folder."""
    folder = Path(job).parent
    output = output or f"run-{random.SystemRandom().getrandbits(48)}"
    overrides = overrides.split() if isinstance(overrides, str) else overrides
    return load_config(str(job), [f"output_dir={folder / output}", *overrides])


def train(job, overrides="", nproc=1, forward_step=default_forward_step, output=None, backend="gloo"):
    config = configured(job, overrides, output)
    return merged(run_ranks(train_on_rank, nproc, config, forward_step, backend=backend))


def assert_same(actual, expected):
    """The promise: losses, norms, evaluation and raw gradients follow the reference."""
    assert [s.sample_ids for s in actual.steps] == [s.sample_ids for s in expected.steps]
    for key in ("loss", "grad_norm", "params_norm", "lr", "target_tokens"):
        ours, theirs = ([getattr(step, key) for step in outcome.steps] for outcome in (actual, expected))
        assert ours == pytest.approx(theirs, rel=TOLERANCE), key
    for ours, theirs in zip(actual.evaluations, expected.evaluations, strict=True):
        assert ours.valid_loss == pytest.approx(theirs.valid_loss, rel=TOLERANCE)
        assert (ours.valid_accuracy, ours.examples) == (theirs.valid_accuracy, theirs.examples)
    for ours, theirs in zip(actual.grads, expected.grads, strict=True):
        assert ours.keys() == theirs.keys()
        # Some gradients, such as a key bias's, are zero but for rounding.
        floor = 1e-2 * max((float(grad.norm()) for grad in theirs.values()), default=0)
        for name, grad in theirs.items():
            assert (ours[name] - grad).norm() <= TOLERANCE * max(grad.norm(), floor), name
