"""A collection that the caller passes to `pretrain()` is the one that everything uses."""

import pytest
import torch.distributed as dist
from harness import assert_same, configured, long, make_job, merged, reference, train_on_rank
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain.pgroups import LayoutError
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import default_forward_step

# No order of axes gives these: the first pair is adjacent, and the others are two apart.
PAIRS, TRIPLES = [[0, 1], [2, 4], [3, 5]], [[0, 2, 3], [1, 4, 5]]


def collection(members):
    return ProcessGroupCollection(**{name: dist.new_subgroups_by_enumeration(m)[0] for name, m in members.items()})


def train_with(config, members):
    groups = collection(members)

    def forward_step(state, batches, model):
        assert all(getattr(state.groups, name) is getattr(groups, name) for name in members)
        return default_forward_step(batches, model)

    return train_on_rank(config, forward_step, groups)


@pytest.mark.parametrize(
    ("axis", "wrapper"),
    [long("tp", "megatron_fsdp"), ("pp", "distributed_optimizer"), long("cp", "torch_fsdp2"), ("tp", "ddp")],
)
def test_a_grid_that_no_order_gives(tmp_path, axis, wrapper):
    job, overrides = make_job(tmp_path), "batch.global_batch_size=6 train.train_iters=2"
    config = configured(job, f"{overrides} parallel.data_parallel={wrapper}")
    assert_same(merged(run_ranks(train_with, 6, config, {axis: PAIRS, "dp": TRIPLES})), reference(job, overrides, 1))


def test_optimizer_instances_follow_the_given_ranks(tmp_path):
    job, overrides = make_job(tmp_path), "batch.global_batch_size=6 train.train_iters=2"
    instances = "parallel.data_parallel=distributed_optimizer parallel.num_distributed_optimizer_instances=2"
    members = {"cp": [[0, 3], [1, 4], [2, 5]], "dp": [[0, 1, 2], [3, 4, 5]]}
    outcomes = run_ranks(train_with, 6, configured(job, f"{overrides} {instances}"), members)
    assert_same(merged(outcomes), reference(job, overrides, 1))


def train_on_megatron_s_grid(config):
    grid = HyperCommGrid([2, 2], ["pp", "tp"], backend="gloo")
    return train_on_rank(config, groups=ProcessGroupCollection(tp=grid.create_pg("tp"), pp=grid.create_pg("pp")))


def test_groups_from_a_hyper_comm_grid(tmp_path):
    job = make_job(tmp_path)
    config = configured(job, "parallel.language.sequence_parallel=true")
    assert_same(merged(run_ranks(train_on_megatron_s_grid, 4, config)), reference(job))


HALVES, STRIDED, ALL = [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("members", "overrides", "message"),
    [
        ({"dp": ALL, "dp_cp": ALL, "dp_cp_ag": HALVES}, "parallel.data_parallel=megatron_fsdp", "does not span"),
        ({"dp": ALL, "dp_cp": ALL, "dp_cp_ag": ALL}, "", "does nothing under ddp"),
        ({"tp": HALVES, "dp": STRIDED}, "parallel.language.tp=4", "tp is 4, but the tp group passed in has 2"),
        ({"tp": HALVES, "dp": HALVES}, "", "a place of its own"),
        ({"tp": HALVES, "dp": STRIDED, "dp_cp": HALVES}, "", r"rank 0's dp_cp group is \[0, 1\]"),
    ],
)
def test_groups_that_cannot_work_are_refused(tmp_path, members, overrides, message):
    with pytest.raises(LayoutError, match=message):
        run_ranks(train_with, 4, configured(make_job(tmp_path), overrides), members)
