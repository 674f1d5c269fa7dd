"""How many samples a training step takes."""

from mimotrain.batchsize.schedule import BatchSchedule
from mimotrain.batchsize.settings import BatchSettings, BatchSizeError

__all__ = ["BatchSchedule", "BatchSettings", "BatchSizeError"]
