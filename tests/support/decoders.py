"""A tiny random model of any causal decoder in transformers, and a plain loop that trains it."""

import copy
import dataclasses
import json
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from commands import call
from harness import TOLERANCE, make_job, train
from tiny_configs import BY_TYPE, SIZES

from mimotrain.data_collate import load_tokenizer

RATE, EPSILON = 3e-3, 1e-4
"""The epsilon is well above the rounding errors that make up a key bias's gradient, so every weight can be compared."""
TEXT_JOB = (
    "tokenizer=bytes model.encoders=null data.valid=null data.seq_length=64 train.train_iters=2 "
    f"optimizer.adam_eps={EPSILON} batch.micro_batch_size=4"
)
_MOST_PARAMETERS = 30_000_000


def _tiny_values(kind):
    """Returns the small sizes that a config class takes, also for the configs inside it."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    values = {kind.attribute_map.get(key, key): size for key, size in SIZES.items()}
    values = {key: size for key, size in values.items() if key in fields}
    values |= {key: 0.0 for key in fields if "drop" in key and type(fields[key].default) is float}
    for key, inner in kind.sub_configs.items():
        if (part := getattr(kind(), key)) is not None:
            named = {"model_type": part.model_type} if inner is transformers.AutoConfig else {}
            values[key] = _tiny_values(type(part)) | named
    if "kv_lora_rank" in values:  # Latent attention has as many keys as queries.
        values |= dict.fromkeys(values.keys() & {"num_key_value_heads"}, SIZES["num_attention_heads"])
    return values | BY_TYPE.get(kind.model_type, {})


def store_decoder(model_type, folder, **more):
    """Saves a tiny model, in which every norm, bias and stored buffer is off its initial value."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_tiny_values(kind) | more)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    assert size < _MOST_PARAMETERS, f"it has {size:,} parameters"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    biases = [values for key, values in model.named_buffers() if key in model.state_dict() and "bias" in key]
    for values in (*(each for each in model.parameters() if each.requires_grad), *biases):
        values.data.add_((0.1 * torch.randn(values.shape)).to(values.dtype))
    model.save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    loaded(folder)(input_ids=torch.arange(5, 45)[None], use_cache=False)
    return folder


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def text_job(folder, source):
    """Returns a job on conversations without media, and the overrides that make `source` its model."""
    return make_job(folder, [0] * 16), f"model.language.from_pretrained={source} {TEXT_JOB}"


def answer_losses(model, tokenizer, record):
    """Returns the loss of each token of a record's answer, from a call with that record alone."""
    question, answer = (turn["value"] for turn in record["conversations"])
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    start, tokens = len(tokenizer.encode(prompt)), torch.tensor(tokenizer.encode(prompt + answer + tokenizer.eos_token))
    logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
    return F.cross_entropy(logits[start - 1 :].float(), tokens[start:], reduction="none")


@torch.no_grad()
def mean_loss(model, records):
    tokenizer = load_tokenizer("bytes")
    return torch.cat([answer_losses(model.eval(), tokenizer, record) for record in records]).mean().item()


def plain_loop(model, job, steps, tokenizer=None, losses_of=answer_losses, rate=RATE):
    """Trains on the samples of `steps`, one at a time. Returns each step's loss, and its gradients after clipping."""
    tokenizer, records = tokenizer or load_tokenizer("bytes"), json.loads((job.parent / "train.json").read_text())
    trained = {key: each for key, each in model.train().named_parameters() if each.requires_grad}
    optimizer, losses, gradients = torch.optim.AdamW(trained.values(), rate, eps=EPSILON, weight_decay=0), [], []
    for step in steps:
        for each in trained.values():  # As in Megatron, a weight that a step leaves out still takes its Adam step.
            each.grad = torch.zeros_like(each)
        loss = torch.cat([losses_of(model, tokenizer, records[sample]) for sample in step.sample_ids]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        gradients.append({key: each.grad.clone() for key, each in trained.items()})
        optimizer.step()
        losses.append(loss.item())
    return losses, gradients


def weight_deviations(found, expected):
    ours, theirs = found.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    return {key: _relative(ours[key].float() - right.float(), right.float().norm()) for key, right in theirs.items()}


def _relative(difference, scale):
    return float(torch.nan_to_num(torch.as_tensor(difference).norm() / max(scale, 1e-30), nan=torch.inf))


def deviations_from_plain_loop(source, folder, overrides="", nproc=1):
    """Trains two steps and exports. Returns the outcome, and how far its losses, gradients and weights are off."""
    job, own = text_job(Path(folder), source)
    outcome = train(job, f"{own} optimizer.weight_decay=0 {overrides}", nproc, output="run")
    status, errors = call("export", job.parent / "run", job.parent / "out")
    assert status == 0, errors[-200:]
    with warnings.catch_warnings(action="ignore"):
        model = loaded(source)
        with torch.device("meta"):  # Loading forgets which weights a class keeps fixed.
            fixed = [key for key, each in type(model)(model.config).named_parameters() if not each.requires_grad]
        for key in fixed:
            model.get_parameter(key).requires_grad_(False)
        losses, gradients = plain_loop(model, job, outcome.steps)
    tables = {"output.weight": model.get_output_embeddings(), "embedding.weight": model.get_input_embeddings()}
    names = {id(table.weight): name for name, table in tables.items() if table is not None}
    model.save_pretrained(job.parent / "plain")  # Loading may change a weight, such as a padding token's row.
    finals = weight_deviations(loaded(job.parent / "out"), loaded(job.parent / "plain"))
    found = {f"final {key}": value for key, value in finals.items()}
    for step, loss, ours, theirs in zip(outcome.steps, losses, outcome.grads, gradients, strict=True):
        found[f"loss at step {step.step}"] = _relative(step.loss - loss, loss)
        floor = 1e-2 * max(grad.norm() for grad in theirs.values())  # Some are zero but for rounding.
        for key, grad in theirs.items():
            own = ours.get(f"language.{names.get(id(model.get_parameter(key)), key)}", 0)
            found[f"gradient of {key} at step {step.step}"] = _relative(own - grad, max(grad.norm(), floor))
    return outcome, found


def assert_as_plain_loop(source, folder, overrides="", nproc=1):
    """Returns the run's summary."""
    outcome, found = deviations_from_plain_loop(source, folder, overrides, nproc)
    assert not {name: value for name, value in found.items() if value > TOLERANCE}
    return "\n".join(outcome.summary)
