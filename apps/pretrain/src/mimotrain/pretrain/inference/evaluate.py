"""Evaluates a checkpoint on held-out data."""

import sys

from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.data.inputs import flops_of, media_encoders
from mimotrain.pretrain.data.loader import StepLoader, data_warnings, open_source
from mimotrain.pretrain.inference.loading import load_session
from mimotrain.pretrain.records import EvalRecord
from mimotrain.pretrain.runtime.bitwise import repeatable_kernels
from mimotrain.pretrain.terminal import printable
from mimotrain.pretrain.training.evaluation import evaluate

_MICRO_BATCHES_PER_PASS = 8


def evaluate_checkpoint(checkpoint: Checkpoint, config: Config) -> EvalRecord:
    """Returns the checkpoint's scores on all of `data.valid`. Every rank must call this."""
    assert config.data.valid
    session = load_session(checkpoint, config)
    share = session.context.share()
    corpus = open_source(config.data.valid, config, session.tokenizer, media_encoders(config, session.tokenizer))
    for line in data_warnings(corpus, training=False) if session.world.rank == 0 else ():
        print(printable(line), file=sys.stderr)
    size = _MICRO_BATCHES_PER_PASS * share.replicas * share.micro_batch_size
    if session.context.bitwise:  # The run's own micro-batches, on any number of replicas.
        size = checkpoint.manifest.batch_sizes[-1][2]
    with repeatable_kernels(config, session.world.device):
        return evaluate(session, StepLoader(corpus, share, session.world, flops_of(config, session.tokenizer)), size)
