"""What a layout that suits a student must also do for its teacher."""

from collections.abc import Iterator

from mimotrain.mimo_models import ModelSettings
from mimotrain.pgroups import ParallelSettings
from mimotrain.pretrain.config.shapes import module_shapes


def teacher_problems(model: ModelSettings, parallel: ParallelSettings) -> Iterator[str]:
    """Yields the ways in which the layout does not divide the teacher. One without experts ignores ep."""
    language, shapes = parallel.language, module_shapes(model)
    for name, shape in shapes.items():
        placed = parallel.encoders.get(name)
        tp = placed.tp if placed else language.tp
        stages = language.pp * language.vpp if name == "language" else placed.pp if placed else 1
        if placed and tp * stages > 1 and not shape.split_by_tp:
            yield f"parallel.encoders.{name} splits an encoder of type {model.encoders[name].type}, which must be whole"
        if not shape.allows_tp(tp):
            uneven = next(((key, size) for key, size in shape.split_by_tp.items() if size % tp), None)
            key, size = uneven or ("num_query_groups", shape.kv_heads)
            yield f"tp {tp} does not divide its {key}, which is {size}"
        if stages > shape.layers:
            yield f"its module {name} has {shape.layers} layer(s) for {stages} pipeline stages"
    if (experts := shapes["language"].experts) % language.ep:
        yield f"ep {language.ep} does not divide its {experts} experts"
    if experts and language.tp > 1 and not language.sequence_parallel:
        yield f"its experts need parallel.language.sequence_parallel under tp {language.tp}"
