"""Finds the rank of a layout that needs the most memory."""

from dataclasses import replace

from mimotrain.mimo_models import Memory, encoder_memory, language_memory, language_parameters
from mimotrain.pretrain.planning.job import Job, Layout


def fullest_rank(job: Job, layout: Layout) -> Memory:
    """Returns the bytes that the layout's fullest rank needs, for all the modules that are placed on it."""
    ranks = _ranks(job, layout)
    if job.config.objective.type == "dpo":  # The reference is a copy of what trains, whose gradients are in fp32.
        ranks = [each._replace(parameters=each.parameters + each.gradients / 4 * job.value_bytes) for each in ranks]
    if job.config.is_bitwise:  # The sums are in fp64, and the optimizer gets its share of them in fp32.
        # That share is as large as one of AdamW's moments.
        with_adamw = _ranks(job.with_adamw, layout) if job.uses_muon else ranks
        shares = (each.optimizer / (2 if job.value_bytes == 4 else 3) for each in with_adamw)
        ranks = [x._replace(gradients=2 * x.gradients + share) for x, share in zip(ranks, shares, strict=True)]
    return max(ranks, key=sum)


def _ranks(job: Job, layout: Layout) -> list[Memory]:
    """Returns the memory of each rank that may be the fullest."""
    by_stage = {stage: [_with_teacher(job, layout, stage)] for stage in _stages(job, layout)}
    separate = []
    for name in job.config.model.encoders:
        memory, placement = _encoder(job, layout, name), layout.encoder(name).placement
        if job.teacher and job.frozen:
            theirs = _encoder(job.frozen, layout.for_frozen(job.frozen), name)
            memory = memory._replace(parameters=memory.parameters + theirs.parameters)
        if placement == "separate":
            separate.append(memory)
        for stage, parts in by_stage.items():
            if placement == "colocated" or (placement == "shared" and stage == 0):
                parts.append(memory)
    return [*separate, *(Memory(*map(sum, zip(*parts, strict=True))) for parts in by_stage.values())]


def _stages(job: Job, layout: Layout) -> set[int]:
    """Returns the stages that may be the fullest. Of those with equal weights, the first has the most activations."""

    def parameters(stage: int) -> float:
        return sum(language_parameters(job.description, layout.tp, layout.ep, layout.pp, layout.vpp, stage))

    stages = {0, min(1, layout.pp - 1), layout.pp - 1}
    if job.config.model.language.moe_layer_freq != 1:  # The first stages may have nothing but dense blocks.
        stages.add(max(range(layout.pp), key=parameters))
    return stages


def _with_teacher(job: Job, layout: Layout, stage: int) -> Memory:
    """Returns a stage's memory for the language model, and for that of any teacher."""
    own = _language(job, layout, stage)
    if not (job.teacher and job.frozen):
        return own
    # A forward pass holds one layer's activations, as recomputation does. It ends before the student's passes begin.
    theirs = _language(job.frozen, replace(layout.for_frozen(job.frozen), recompute=True), stage)
    parameters, activations = own.parameters + theirs.parameters, max(own.activations, theirs.activations)
    if stage == layout.pp - 1:
        row = job.teacher.settings.language.hidden_size * job.value_bytes
        targets = layout.micro_batches(job) * layout.row_samples(job) * job.samples.tokens * job.samples.target_share
        activations += targets / layout.cp * row  # Its hidden states are kept for the whole step.
        if layout.tp > 1 and job.teacher.vocab_size > job.description.vocab_size:  # Its rows are copied into line.
            parameters += job.description.vocab_size / layout.tp * row
    return own._replace(parameters=parameters, activations=activations)


def _language(job: Job, layout: Layout, stage: int) -> Memory:
    return language_memory(
        replace(job.description, seq_length=layout.longest_row(job)),
        stage=stage,
        tp=layout.tp,
        cp=layout.cp,
        ep=layout.ep,
        pp=layout.pp,
        vpp=layout.vpp,
        dp=layout.dp,
        micro_batch_size=1,
        micro_batches=layout.micro_batches(job),
        recompute=layout.recompute,
        recompute_layers=layout.recompute_layers,
        virtual_layout=(job.virtual.slices["language"], job.virtual.max_cp) if job.virtual else None,
        value_bytes=job.value_bytes,
        wrapper=layout.data_parallel,
        muon=job.uses_muon,
    )


def _encoder(job: Job, layout: Layout, name: str) -> Memory:
    choice, in_flight = layout.encoder(name), layout.micro_batches(job)
    if choice.placement != "colocated":  # A colocated encoder runs the whole step before any backward pass.
        in_flight = min(in_flight, layout.pp + 1 if choice.placement == "separate" else layout.pp)
    whole = encoder_memory(
        job.description,
        name,
        tp=choice.tp,
        replicas=choice.dp * (layout.cp if choice.placement == "shared" else 1),
        items_at_once=layout.units_at_once(job, name),
        micro_batches_in_flight=in_flight,
        recompute=layout.recompute,
        value_bytes=job.value_bytes,
        wrapper=layout.data_parallel,
        muon=job.uses_muon,
    )
    return Memory(*(part / choice.pp for part in whole))
