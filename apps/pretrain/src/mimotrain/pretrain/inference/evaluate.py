"""Evaluates a checkpoint, or a model before training, on held-out data: its loss, and the answers it generates."""

import json
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mimotrain.data_collate import Corpus, DataError, answer_prompts
from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.data.inputs import flops_of
from mimotrain.pretrain.data.loader import StepLoader, data_warnings, open_held_out
from mimotrain.pretrain.inference.answers import Answerer, Question
from mimotrain.pretrain.inference.decoding import Decoding
from mimotrain.pretrain.inference.media_keys import keys_of_sample
from mimotrain.pretrain.inference.model import load_session, session_encoders
from mimotrain.pretrain.inference.reasoning import Reply, ReplyReader
from mimotrain.pretrain.records import EvalRecord
from mimotrain.pretrain.runtime.session import Session
from mimotrain.pretrain.terminal import printable
from mimotrain.pretrain.training.evaluation import evaluate

type Prediction = dict[str, object]

_MICRO_BATCHES_PER_PASS = 8


def evaluate_model(
    checkpoint: Checkpoint | None,
    config: Config,
    decoding: Decoding | None = None,
    check_data: Callable[[Corpus], None] | None = None,
) -> tuple[EvalRecord, list[Prediction]]:
    """Returns the scores on all held-out samples and, given a way of `decoding`, generated answers.

    Without a checkpoint, the model is the one that the config starts from. Every rank must call this.
    """
    session = load_session(checkpoint, config, for_loss=True)
    share, tokenizer = session.context.share(session.objective), session.tokenizer
    corpus = open_held_out(config, tokenizer, session_encoders(session))
    if check_data:
        check_data(corpus)
    if session.world.rank == 0:
        for line in data_warnings(corpus, training=False):
            print(printable(line), file=sys.stderr)
    size = _MICRO_BATCHES_PER_PASS * share.replicas * share.micro_batch_size
    if share.micro_batch_tokens:
        size *= max(1, int(share.micro_batch_tokens / corpus.index.lengths.mean()))
    if share.fixed_micro_batches:  # The run's own micro-batches, on any number of replicas.
        size = (
            checkpoint.manifest.batch_sizes[-1][2] if checkpoint else config.batch.thresholds(config.data.seq_length)[0]
        )
    loader = StepLoader(corpus, share, session.world, flops_of(config, tokenizer))
    with session.context.numerics.process_settings(session.world.device):
        return evaluate(session, loader, size), predict(session, loader, decoding) if decoding else []


def predict(session: Session, loader: StepLoader, decoding: Decoding) -> list[Prediction]:
    """Returns every answer's prediction, in the data's order. Ranks with the whole model share the work."""
    corpus, world = loader.corpus, session.world
    answerer, reader = Answerer(session, decoding), ReplyReader(session.tokenizer)
    own = [i for i in range(world.rank, len(corpus), world.size) if i not in loader.skipped and corpus.turns(i)]
    found: dict[int, list[Prediction]] = defaultdict(list)
    waiting: deque[tuple[list[int], Prediction]] = deque()

    def questions() -> Iterator[Question]:
        for i in own:
            work.done, work.total = i, len(corpus)  # The other ranks have come about as far.
            for prompt, reference in answer_prompts(corpus, i):
                asked = prompt["input_ids"][0].tolist()
                row = _origin(corpus, i) | {"media": _files(corpus, i, len(asked)), "prompt": reader.text(asked)}
                row |= columns("reference", reader.read(asked, reference))
                found[i].append(row)
                waiting.append((asked, row))
                yield Question(prompt, keys_of_sample(corpus, i, len(asked)) if decoding.sampling else ())

    with activity("Generating answers") as work:
        for batch in answerer.batches(questions()):
            for tokens, whole in answerer.answers(batch):
                asked, row = waiting.popleft()
                row.update(columns("prediction", reader.read(asked, tokens)), whole=whole)
        found = {sample_id: each for theirs in world.all_gather(found).values() for sample_id, each in theirs.items()}
    if not (predictions := [each for sample_id in sorted(found) for each in found[sample_id]]):
        raise DataError("--generate has nothing to answer: the held-out data holds no conversations.")
    return predictions


def _origin(corpus: Corpus, sample_id: int) -> Prediction:
    """Names an answer's record, and its source if that has a name."""
    row: Prediction = {"record": corpus.name_of(sample_id)}
    if source := corpus.source_of(sample_id).name:
        row["source"] = source
    return row


def _files(corpus: Corpus, sample_id: int, prompt_length: int) -> list[str]:
    """Returns the paths of the media in a prompt."""
    items = (item for item in corpus.sample(sample_id).media if item.start < prompt_length)
    paths = (file.path for item in items for file in item.file.frames or [item.file])
    return list(dict.fromkeys(paths))  # Several encoders may take one file.


def columns(name: str, reply: Reply) -> Prediction:
    """Returns a reply's keys in a row of JSON."""
    return {name: reply.answer, f"{name}_reasoning": reply.reasoning} if reply.reasoning else {name: reply.answer}


def _only_reasons(prediction: Prediction, side: str) -> bool:
    """Tells whether the `reference` or the `prediction` is a think block that no answer follows."""
    return f"{side}_reasoning" in prediction and not prediction[side]


def scores(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Returns exact match, word error rate and chrF over all predictions, and over each named source's.

    One whose reference only reasons is left out, or a model that never answers would match it.
    """
    import jiwer
    from sacrebleu.metrics import CHRF

    groups: dict[str, list[Prediction]] = defaultdict(list)
    for each in predictions:
        if _only_reasons(each, "reference"):
            continue
        groups[""].append(each)
        if "source" in each:
            groups[f"/{each['source']}"].append(each)
    found = {}
    for suffix, group in groups.items():
        references, answers = ([str(each[key]) for each in group] for key in ("reference", "prediction"))
        found[f"exact_match{suffix}"] = sum(each["reference"] == each["prediction"] for each in group) / len(group)
        spaced = ([" ".join(text.split()) for text in side] for side in (references, answers))
        found[f"wer{suffix}"] = float(jiwer.wer(*spaced))  # jiwer parts words at spaces alone.
        found[f"chrf{suffix}"] = CHRF().corpus_score(answers, [references]).score
    return found


def score_warnings(predictions: Sequence[Prediction]) -> list[str]:
    counts = {
        "answer(s) were cut at --max-new-tokens or data.seq_length": sum(not each["whole"] for each in predictions),
        "prediction(s) end in their think block, and count as empty": sum(
            _only_reasons(each, "prediction") for each in predictions
        ),
        "reference(s) have nothing after their think block, and are not scored": sum(
            _only_reasons(each, "reference") for each in predictions
        ),
    }
    return [f"warning: {count:,} {what}." for what, count in counts.items() if count]


def write_predictions(predictions: Sequence[Prediction], path: Path) -> None:
    try:
        with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(each, ensure_ascii=False) + "\n" for each in predictions)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from None
