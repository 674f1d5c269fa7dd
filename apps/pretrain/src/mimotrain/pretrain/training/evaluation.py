"""Measures the model on all held-out samples."""

from collections import Counter
from collections.abc import Iterator
from itertools import batched, pairwise

from torch import Tensor

from mimotrain.data_collate import MicroBatch, thumbnail
from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.data.loader import StepLoader, Steps
from mimotrain.pretrain.hooks.files import has_evaluation
from mimotrain.pretrain.records import EvalRecord, Example
from mimotrain.pretrain.runtime.session import Session
from mimotrain.pretrain.training.hook_calls import HookCalls
from mimotrain.pretrain.training.run import Run
from mimotrain.schedules import Reduction

_EXAMPLES = 5


def is_evaluation_owed(run: Run) -> bool:
    """Tells whether a resumed run ended before it had evaluated the step that it saved. Every rank must call this."""
    if not _is_due(run):
        return False
    logged = run.world.rank == 0 and has_evaluation(run.config.output_dir / "metrics.jsonl", run.progress.step)
    return not run.world.all_gather(logged)[0]


def evaluate_if_due(run: Run, hooks: HookCalls) -> None:
    """Evaluates at every `train.eval_interval` and after the run's final step. Every rank must call this."""
    if run.valid_loader and _is_due(run):
        schedule = run.plan.schedule
        size = schedule.batch_size(schedule.samples_after(run.progress.step - 1))
        hooks.after_evaluation(evaluate(run, run.valid_loader, size))


def _is_due(run: Run) -> bool:
    step, interval = run.progress.step, run.config.train.eval_interval
    is_last = step == run.plan.horizon.train_iters
    return bool(run.valid_loader and step and (is_last or (interval and step % interval == 0)))


def evaluate(session: Session, loader: StepLoader, size: int) -> EvalRecord:
    """Returns the model's scores on the loader's whole corpus, which it takes `size` samples at a time."""
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    exact_matches: Counter[bool] = Counter()
    examples: dict[int, Example] = {}
    bad: dict[int, str] = {}
    with activity("Evaluating samples") as work:
        work.total = len(loader.corpus)
        steps = Steps(loader, batched(range(len(loader.corpus)), size))
        for step in steps:
            reduction = Reduction(session.world.device)
            pending = session.run_micro_batches(step, loader.corpus, reduction, training=False)
            steps.read_ahead(reduction)
            reduction.run()
            result = pending()
            for name, (total, count) in {**result.reports, "loss": (result.loss_sum, result.targets)}.items():
                sums.update({name: total})
                counts.update({name: count})
            bad.update(step.skipped)
            work.done += len(step.sample_ids)
            for batch, choices in zip(step.micro_batches, result.first_choices, strict=False):
                for sample_id, expected, chosen in _answers(batch, choices):
                    exact_matches[expected == chosen] += 1
                    if sample_id < _EXAMPLES and (turns := loader.corpus.turns(sample_id)):
                        answer, picture = _greedy_answer(session, expected, chosen), thumbnail(loader.corpus, sample_id)
                        examples[sample_id] = Example(loader.corpus.name_of(sample_id), *turns, *answer, picture)
        all_ranks = session.world.all_gather((exact_matches, examples)).values()

    exact_matches = sum((theirs for theirs, _ in all_ranks), Counter[bool]())
    examples = {sample_id: example for _, theirs in all_ranks for sample_id, example in theirs.items()}
    means = {f"valid_{name}": sums[name] / count for name, count in counts.items() if count}
    return EvalRecord(
        step=session.progress.step,
        valid_loss=means.pop("valid_loss", float("nan")),
        valid_accuracy=exact_matches[True] / exact_matches.total() if exact_matches else None,
        examples=tuple(examples[sample_id] for sample_id in sorted(examples)),
        bad_records=tuple(bad.values()),
        metrics=means,
    )


def _greedy_answer(session: Session, expected: list[int], chosen: list[int]) -> tuple[str, bool]:
    """Returns the model's answer up to its first mistake, and whether that is all of it.

    Its choices after a mistake follow the true tokens, and not its own.
    """
    tokens: list[int] = []
    for right, token in zip(expected, chosen, strict=True):
        tokens.append(token)
        if token != right or token == session.tokenizer.eos_token_id:
            break
    text = str(session.tokenizer.decode(tokens, skip_special_tokens=True)).strip()  # A template may add spaces.
    return text, tokens[-1] in (expected[len(tokens) - 1], session.tokenizer.eos_token_id)


def _answers(batch: MicroBatch, choices: Tensor | None) -> Iterator[tuple[int, list[int], list[int]]]:
    """Yields, for each sample with targets, its id, its targets, and the model's first choices for them."""
    if choices is None or choices.shape != batch["labels"].shape:
        return
    choices, bounds = choices.cpu(), list(pairwise(batch["cu_seqlens"].tolist()))
    if "forks" in batch:  # Of a pair, only the chosen answer is expected.
        bounds = [(start, second) for (start, _), second in zip(bounds, batch["forks"][:, 1].tolist(), strict=False)]
    for sample_id, (start, end) in zip(batch["sample_ids"].tolist(), bounds, strict=False):
        targets = batch["loss_mask"][0, start:end].nonzero().squeeze(1) + start
        if len(targets):
            yield sample_id, batch["labels"][0, targets].tolist(), choices[0, targets].tolist()
