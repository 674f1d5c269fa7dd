"""Moves a random model's bitwise run over random layouts, one step in each, and compares it with an unbroken one."""

import contextlib
import math
import random
from dataclasses import dataclass
from pathlib import Path

from harness import assert_bitwise, configured, joined, parallel, train
from random_models import FAMILIES, STEPS, TOWERS, chance, write_job

from mimotrain.pgroups import LayoutError
from mimotrain.pretrain import ConfigError
from mimotrain.pretrain.config import Plan

RANKS = [2, 2, 2, 2, 3, 3, 4, 4, 4, 4, 4, 6]
AXES = {"tp": [1, 1, 2, 3], "cp": [1, 1, 2], "pp": [1, 1, 2], "dp": [1, 1, 1, 1, 2, 3]}
# A layout is drawn around one of these. Left to chance, the sizes that few models and keys allow would hardly occur.
LEADS = [
    *[("tp", size) for size in (2, 3, 3, 4, 4, 6)],
    *[("cp", size) for size in (2, 3, 3, 4)],
    *[(axis, 2) for axis in ("pp", "dp", "encoder pp", "encoder dp")],
]
ORDERS = ["tp-cp-ep-pp-dp", "tp-ep-dp-cp-pp", "pp-tp-cp-ep-dp", "cp-tp-ep-dp-pp", "ep-dp-pp-cp-tp"]
MICRO_BATCHES = [*(f"size={size}" for size in (1, 2, 3, 5)), *(f"tokens={tokens}" for tokens in (50, 256, 1000))]
ATTEMPTS = 1000


@dataclass(frozen=True)
class Layout:
    nproc: int
    words: str
    """As `harness.parallel` takes them."""
    keys: str

    @property
    def overrides(self):
        return f"{parallel(self.words)} {self.keys}"

    def __str__(self):
        return f"{self.nproc} ranks: {self.words}, {self.keys.replace('parallel.', '').replace('batch.', '')}"


def placed(rng, name, encoder, lead, language_ranks):
    """Returns an encoder's part of a layout, and the ranks that it takes for itself."""
    leads = lead[0].startswith("encoder")
    whole, placement = encoder.type in TOWERS, rng.choice(["", "", "colocated", "separate"] + ["separate"] * 8 * leads)
    if placement == "colocated":
        tp = 1 if whole else rng.choice([tp for tp in (1, 2, 3, 4, 6) if language_ranks % tp == 0])
        return f"; {name} colocated tp={tp}", 0
    if placement == "separate":
        tp = 1 if whole else rng.choice([1, 2, 2, 3])
        pp, dp = (lead[1] if lead[0] == f"encoder {axis}" else 1 for axis in ("pp", "dp"))
        return f"; {name} separate tp={tp} pp={pp} dp={dp}", tp * pp * dp
    return "", 0


def any_layout(rng, model, lead, micro_batch):
    sizes = {axis: lead[1] if axis == lead[0] else rng.choice(choices) for axis, choices in AXES.items()}
    ranks, replicas, experts = math.prod(sizes.values()), sizes["dp"] * sizes["cp"], model.language.num_experts
    if experts and chance(rng, 0.8):
        sizes["ep"] = math.gcd(replicas, experts, rng.choice([6, 12]))
    if sizes["pp"] > 1 and model.language.num_layers == 4 and chance(rng, 0.8):
        sizes["vpp"] = 2
    words = [f"{axis}={size}" for axis, size in sizes.items() if size > 1]
    words += ["sp"] * (sizes["tp"] > 1 and (bool(experts) or chance(rng, 0.5)))
    words += rng.choice([[], [], ["zero"], ["zero"], ["zero", "2_instances"], ["no_overlap"]])
    words += rng.choice([[], [], ["full"], ["selective"]])
    encoders = [placed(rng, name, encoder, lead, ranks) for name, encoder in model.encoders.items()]
    order = f"parallel.order={rng.choice(ORDERS)} " * chance(rng, 0.3)
    return Layout(
        ranks + sum(own for _, own in encoders),
        " ".join(words) + "".join(part for part, _ in encoders),
        f"{order}batch.micro_batch_{micro_batch}",
    )


def valid_layout(rng, job, model, micro_batch):
    """Draws until the product takes a layout, and says that it keeps the bits."""
    for _ in range(ATTEMPTS):
        lead = rng.choice(LEADS)
        nproc = max(lead[1], rng.choice(RANKS))
        candidates = (any_layout(rng, model, lead, micro_batch) for _ in range(ATTEMPTS))
        if layout := next((each for each in candidates if each.nproc == nproc), None):
            with contextlib.suppress(ConfigError, LayoutError):
                config = configured(job, layout.overrides)
                if not config.asked_virtual_layout.needs(config.parallel):
                    Plan.layout(config, nproc)
                    return layout
    raise RuntimeError(f"no layout was taken for {job.read_text()}")


@dataclass(frozen=True)
class Draw:
    job: Path
    alone: str
    """The overrides of the unbroken run."""
    layouts: list

    @classmethod
    def of(cls, seed, number, folder):
        """Writes a draw's files. It does not depend on the draws before it."""
        rng = random.Random(f"{seed} {number}")
        family, (first, *micro_batches) = rng.choice(FAMILIES), rng.sample(MICRO_BATCHES, 1 + STEPS)
        alone = f"batch.micro_batch_{first}"
        for _ in range(ATTEMPTS):
            job = write_job(rng, folder, family)
            try:
                model = configured(job, alone).model
            except ConfigError as error:
                refusal = error
            else:
                return cls(job, alone, [valid_layout(rng, job, model, each) for each in micro_batches])
        raise refusal

    def check(self):
        """Raises unless the moved run has the bits of the unbroken one."""
        expected, parts = train(self.job, self.alone), []
        assert any(step.grad_norm for step in expected.steps), "the unbroken run has no gradients to compare"
        for layout, grads in zip(self.layouts, expected.grads, strict=True):
            parts.append(train(self.job, f"{layout.overrides} train.exit_interval=1", layout.nproc, output="moved"))
            # The final weights would differ too, but this names the layout and the layers.
            differing = [name for name, grad in grads.items() if not grad.equal(parts[-1].grads[0][name])]
            assert not differing, f"on {layout}, {len(differing)} of {len(grads)} gradients differ: {differing[:4]}"
        assert_bitwise(joined(*parts), expected)

    def features(self):
        """Returns, for each thing that a draw may have, whether this one has it in its model or any layout."""
        config = configured(self.job, self.alone)
        layouts = [configured(self.job, layout.overrides).parallel for layout in self.layouts]
        return {"model": _model_features(config), "layouts": _layout_features(layouts, config.model.language)}

    def __str__(self):
        model = ", ".join(name for name, present in self.features()["model"].items() if present)
        return " | ".join([model, *map(str, self.layouts)])


def _model_features(config):
    language, encoders = config.model.language, config.model.encoders.values()
    modules, kinds = [language, *encoders], {encoder.type for encoder in encoders}
    return {
        **{family: language.architecture == family for family in FAMILIES},
        **{precision: config.precision == precision for precision in ("fp32", "bf16")},
        **{f"{heads} heads": language.num_attention_heads == heads for heads in (4, 6, 12)},
        "Muon": config.optimizer.type == "muon",
        "tied": language.share_embeddings_and_output_weights,
        "dropout": any(module.hidden_dropout or module.attention_dropout for module in modules),
        "LoRA": bool(language.lora),
        "encoder LoRA": any(encoder.lora for encoder in encoders),
        "LoRA dropout": any(module.lora and module.lora.dropout for module in modules),
        **{f"top-{k}": bool(language.num_experts) and language.moe_router_topk == k for k in (1, 2, 3)},
        "balancing loss": language.moe_aux_loss_coeff > 0,
        "balancing by sample": language.moe_router_load_balancing_type == "seq_aux_loss",
        "z-loss": bool(language.moe_z_loss_coeff),
        "frozen parts": any(part.frozen for part in [*modules, *(encoder.projector for encoder in encoders)]),
        "text only": not kinds,
        **{kind: kind in kinds for kind in ("clip", "whisper")},
        **{f"{kind} projector": any(each.projector.type == kind for each in encoders) for kind in ("linear", "mlp")},
        "M-RoPE": bool(kinds & TOWERS.keys()),
        "deepstack": any(encoder.family.deepstack_levels for encoder in encoders),
        **{key: value is not None for key, value in config.bitwise.model_dump(exclude={"max_cp"}).items()},
        **{f"max_cp {size}": config.bitwise.max_cp == size for size in (2, 3, 4)},
    }


def _layout_features(layouts, language):
    own = [layout.language for layout in layouts]
    encoders = [encoder for layout in layouts for encoder in layout.encoders.values()]
    return {
        **{axis: any((getattr(each, axis) or 1) > 1 for each in own) for axis in ("tp", "cp", "ep", "pp", "vpp", "dp")},
        **{f"tp {size}": any(each.tp == size for each in own) for size in (2, 3, 4, 6)},
        "tp above the key heads": any(each.tp > language.kv_heads for each in own),
        "sequence parallelism": any(each.sequence_parallel for each in own),
        "cp 3": any(each.cp == 3 for each in own),
        "distributed optimizer": any(layout.data_parallel == "distributed_optimizer" for layout in layouts),
        "recomputation": any(layout.recompute_granularity for layout in layouts),
        "another order": any(layout.rank_order in ORDERS for layout in layouts),
        **{kind: any(each.placement == kind for each in encoders) for kind in ("colocated", "separate")},
        **{f"encoder {x}": any((getattr(each, x) or 1) > 1 for each in encoders) for x in ("tp", "pp", "dp")},
    }
