"""What follows from a config and a number of ranks, before anything starts."""

from dataclasses import dataclass
from typing import Self

from mimotrain.batchsize import BatchSchedule, BatchSizeError
from mimotrain.mimo_models import ModelSettings
from mimotrain.pgroups import ModuleShape, RankMap
from mimotrain.pretrain.config.horizon import Horizon
from mimotrain.pretrain.config.schema import Config


@dataclass(frozen=True)
class Plan:
    rank_map: RankMap
    schedule: BatchSchedule
    horizon: Horizon

    @classmethod
    def of(cls, config: Config, world_size: int, consumed: int = 0) -> Self:
        """Raises if the layout is impossible, or cannot share the batches that follow `consumed` samples."""

        def schedule_for(dp: int) -> BatchSchedule:
            schedule = BatchSchedule(config.batch, seq_length=config.data.seq_length, data_parallel_size=dp)
            schedule.check(consumed)
            return schedule

        def suits(dp: int) -> bool:
            try:
                schedule_for(dp)
            except BatchSizeError:
                return False
            return True

        rank_map = RankMap.of(config.parallel, world_size, module_shapes(config.model), suits)
        try:
            schedule = schedule_for(rank_map.grids["language"].dp)
        except BatchSizeError as error:
            raise BatchSizeError(f"{error}\n{rank_map.way_out(suits)}".strip()) from None
        return cls(rank_map, schedule, Horizon.of(config, schedule))


def module_shapes(model: ModelSettings) -> dict[str, ModuleShape]:
    language = model.language
    shapes = {
        "language": ModuleShape(
            language.num_layers, model.split_sizes("language"), language.kv_heads, language.num_experts or 0
        )
    }
    return shapes | {name: ModuleShape(e.used_layers, model.split_sizes(name)) for name, e in model.encoders.items()}
