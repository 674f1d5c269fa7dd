"""What a layout needs to know of a model."""

from mimotrain.mimo_models import ModelSettings
from mimotrain.pgroups import ModuleShape


def module_shapes(model: ModelSettings) -> dict[str, ModuleShape]:
    """Returns, by module name, the sizes that a layout must divide."""
    language = model.language
    sizes = language.num_layers, model.split_sizes("language"), language.kv_heads, language.num_experts or 0
    shapes = {"language": ModuleShape(*sizes, whole=bool(language.family.whole_because))}
    return shapes | {name: ModuleShape(e.used_layers, model.split_sizes(name)) for name, e in model.encoders.items()}
