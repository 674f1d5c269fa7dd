"""Loads a teacher, or another named frozen model, onto the student's ranks."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, cast

from megatron.core.dist_checkpointing import ShardedTensor

from mimotrain.data_collate import DataError
from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.checkpoints.buffers import starting_buffers
from mimotrain.pretrain.checkpoints.kept_files import with_sources
from mimotrain.pretrain.checkpoints.loading import load_model, shared_content_check
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.state import weights_hash
from mimotrain.pretrain.checkpoints.teacher_config import TEACHER, check_layout, naming, teacher_config
from mimotrain.pretrain.checkpoints.tensors import boxes
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.config.roles import Role, declared_role
from mimotrain.pretrain.data.inputs import description_of, media_encoders, tokenizer_of
from mimotrain.pretrain.data.same_inputs import check_same_media, check_same_tokens
from mimotrain.pretrain.runtime.frozen import Teacher
from mimotrain.pretrain.runtime.session import Session
from mimotrain.schedules import ParallelModule, StepRunner, shards_of


def load_teacher(session: Session, student_start: StartingPoint, name: str, source: str) -> Teacher:
    """Returns the frozen model `name`, from a pretrained model or a run. Every rank must call this."""
    world, teaches = session.world, session.objective.identity.name == "distill"
    key = TEACHER if teaches else f"the frozen model {name!r} from"

    with naming(key, source):
        with activity(f"Opening {source}"):
            found = teacher_config(session.config, source, shared_content_check(world), teaches=teaches)
        config, checkpoint = found.config, found.checkpoint
        check_layout(config)
        start = StartingPoint(checkpoint, ("language", *config.model.encoders)) if checkpoint else StartingPoint()
        try:
            tokenizer = tokenizer_of(config)
        except DataError as error:
            raise ConfigError(f"its tokenizer is needed, to compare it with the student's. {error}") from None
        check_same_tokens(session.tokenizer, tokenizer)
        student = with_sources(session.config, student_start.copies)
        ours = media_encoders(student, session.tokenizer, starting_buffers(student_start))
        check_same_media(ours, media_encoders(config, session.tokenizer, starting_buffers(start)))
        config = _padded_for(session, config, description_of(config, tokenizer, stored=()).vocab_size)
        context = session.context.for_frozen_model(config)
        modules = load_model(context, tokenizer, start, training=False).modules
    placements = {name: context.placement(name) for name in config.model.encoders}
    digest = hashlib.sha256(repr((weights_hash(_rounded(modules), world), _function(config))).encode()).hexdigest()
    origin = str(checkpoint.path) if checkpoint else source
    return Teacher(modules, StepRunner(modules, world.device, placements), origin, digest[:16])


def _padded_for(student: Session, teacher: Config, rows: int) -> Config:
    """Pads the teacher's table to the student's, if it is no larger.

    Its slices can then be used as they are, and a token that only the student has finds a row of zeros.
    """

    def slices(config: Config) -> int:
        return config.virtual_layout.slices.get("language", 1) if config.is_bitwise else config.parallel.language.tp

    wanted = description_of(student.config, student.tokenizer, stored=()).padded_vocab_size(slices(student.config))
    if teacher.model.language.family.whole_because and rows < len(student.tokenizer):
        raise ConfigError(f"it has rows for {rows:,} tokens, and the student has {len(student.tokenizer):,}.")
    if rows > wanted:
        return teacher
    multiple = {"make_vocab_size_divisible_by": math.ceil(wanted / slices(teacher))}
    model = teacher.model.model_copy(update={"language": teacher.model.language.model_copy(update=multiple)})
    return teacher.model_copy(update={"model": model})


def _rounded(modules: dict[str, ParallelModule]) -> Iterator[ShardedTensor]:
    """Yields this rank's share of the weights in bf16, so that their hash is the same in either precision."""
    for module in modules.values():
        for shard in shards_of(module):
            if shard.primary:
                pieces = cast(Any, module.unwrapped[shard.chunk]).pieces[shard.name]
                yield from boxes("weight", shard.weight.bfloat16(), shard.start, shard.shape, pieces)


def _function(config: Config) -> list[dict[str, object]]:
    """Returns the settings that make the same weights compute something else."""
    return [
        module.model_dump(
            include={key for key, field in type(module).model_fields.items() if declared_role(field) is Role.FUNCTION},
            exclude_defaults=True,
        )
        for module in (config.model.language, *config.model.encoders.values())
    ]
