"""The manual's reward-weighted loss, against the same loss in transformers."""

import os
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

import mimotrain.pretrain
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import Hook, pretrain
from mimotrain.pretrain.cli import main

MANUAL = Path(__file__).parents[2] / "docs/python-api.md"


class Steps(Hook):
    def __init__(self):
        self.records = []

    def after_step(self, record):
        self.records.append(record)


def their_log_probs(run, records):
    """Each completion's summed log-probability under the run's last weights."""
    assert main(["export", run, f"{run}-export"]) == 0
    model = transformers.AutoModelForImageTextToText.from_pretrained(f"{run}-export")
    tokenizer, sums = transformers.AutoTokenizer.from_pretrained(f"{run}-export"), []
    for record in records:
        chat = [{"role": "user", "content": record["prompt"]}, {"role": "assistant", "content": record["completion"]}]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False))
        log_probs = model(ids[None]).logits[0].detach().log_softmax(-1)
        sums.append(log_probs[range(start - 1, len(ids) - 1), ids[start:]].sum())
    return torch.stack(sums)


def run_example(folder):
    """Returns the last step's loss and drift, as logged and as computed from the weights that the step had."""
    os.chdir(folder)
    [code] = (each for each in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL) if "reward" in each)
    names, steps = {"__name__": "example"}, Steps()

    def watched(config, *arguments, **options):
        def stopped_early(output, **more):
            train = config.train.model_copy(update={"exit_interval": config.train.train_iters - 1})
            changed = config.model_copy(update={"train": train, "output_dir": Path(output), **more})
            pretrain(changed, *arguments, **options)

        pretrain(config, *arguments, hooks=[steps], **options)
        stopped_early("before")
        stopped_early("start", optimizer=config.optimizer.model_copy(update={"lr": 0.0}))

    with patch.object(mimotrain.pretrain, "pretrain", watched):
        exec(code, names)
    records, last = names["records"], steps.records[-1]
    ours, start = their_log_probs("before", records), their_log_probs("start", records)
    rewards, drift = torch.tensor([record["reward"] for record in records]), (ours - start) ** 2
    return (last.loss, last.metrics["drift"]), ((0.01 * drift - rewards * ours).mean().item(), drift.mean().item())


@pytest.mark.long
def test_its_loss_is_that_of_a_plain_computation(tmp_path):
    [(logged, computed)] = run_ranks(run_example, 1, tmp_path, timeout=300)
    assert logged == pytest.approx(computed, rel=1e-4) and computed[1] > 1
