"""Lists the record forms, and tells which of them a record has."""

from ..modalities.registry import MODALITIES
from ..readers.base import column_key
from ..readers.json_records import is_turn
from ..settings import DataError
from .base import RecordForm
from .conversation_forms import CaptionForm, CauldronForm, InstructionForm, MessagesForm
from .document_forms import DocumentForm, InterleavedForm
from .media_finder import MediaFinder
from .pair_form import PairForm
from .record import FILE_KEYS, ParseOptions, Record

FORMS: tuple[RecordForm, ...] = (
    MessagesForm(),
    InstructionForm(),
    CauldronForm(),
    InterleavedForm(),
    CaptionForm(),
    DocumentForm(),
)
"""In the order in which they are tried."""

_PAIRS = PairForm()


def known_columns(options: ParseOptions) -> set[str]:
    """Returns the keys that some form reads."""
    other_keys = (modality.other_keys for modality in MODALITIES.values())
    own_keys = (form.columns for form in FORMS)
    return {*FILE_KEYS, *map(column_key, options.keep_columns)}.union(*options.keys.values(), *other_keys, *own_keys)


def match_form(raw: object, options: ParseOptions, finder: MediaFinder) -> tuple[RecordForm, Record]:
    """Returns the first form that a reader's record matches, and the record for it. Raises DataError if none does."""
    if isinstance(raw, DataError):
        raise raw
    if isinstance(raw, list) and any(map(is_turn, raw)):
        raw = {options.keys["messages"][0]: raw}
    if not isinstance(raw, dict):
        raise DataError(f"the record is {raw!r:.80}, not a JSON object.")
    record = Record(raw, options, finder)
    if options.pairs:
        if not _PAIRS.matches(record):
            raise DataError(
                f"it has no rejected answer among its keys, {list(record.values)!r:.200}, but `objective.type: dpo` "
                "takes only pairs. Give other names in data.columns, as in {chosen: good, rejected: bad}."
            )
        return _PAIRS, record
    _refuse_preferences(record)
    for form in FORMS:
        if form.matches(record):
            return form, record
    if empty := [key for key in options.keys["messages"] + options.keys["text"] if key in record.values]:
        raise DataError(f"its {empty[0]!r} has no value.")
    raise DataError(
        f"its keys, {list(record.values)!r:.200}, are those of no form that is read: 'messages', 'prompt' with "
        "'completion', media with a 'caption', or 'text'. Give other names in data.columns, as in "
        "{prompt: q, completion: a}, or convert the records with the source's preprocess."
    )


def _refuse_preferences(record: Record) -> None:
    """Raises DataError for a pair of a good and a bad answer, unless it is clear that the good one is to be learnt."""
    key = record.first_key(*record.options.keys["chosen"], *record.options.keys["rejected"])
    if not key or isinstance(record.values[key], bool):
        return
    named = {name for field in ("messages", "completion", "text") for name in record.options.keys[field]}
    # Some data sets repeat the chosen conversation as `messages`, for supervised training.
    repeated = record.get("messages") is not None and record.get("messages") == record.values.get("chosen")
    if not (repeated or named & set(record.options.keys["chosen"])):
        raise DataError(
            f"it has {key!r}, and so is preference data, which needs `objective.type: dpo`. To learn the chosen "
            "answers alone, give the source a preprocess function that returns each prompt with its chosen answer."
        )
