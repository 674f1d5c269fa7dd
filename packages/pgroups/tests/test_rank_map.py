import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from megatron.core.parallel_state import RankGenerator  # noqa: TID251

from mimotrain.pgroups import Grid, LayoutError, ModuleShape, ParallelSettings, RankMap

DENSE = {
    "tp": "tp",
    "cp": "cp",
    "dp": "dp",
    "pp": "pp",
    "mp": "tp-pp",
    "tp_cp": "tp-cp",
    "dp_cp": "dp-cp",
    "dp_cp_ag": "dp-cp",
    "intra_dp_cp_gloo": "dp-cp",
    "tp_dp_cp": "tp-dp-cp",
}
EXPERT = {
    "ep": "ep",
    "expt_tp": "tp",
    "expt_dp": "dp",
    "expt_dp_ag": "dp",
    "intra_expt_dp_gloo": "dp",
    "tp_ep": "tp-ep",
    "tp_ep_pp": "tp-ep-pp",
}
SIZES = st.sampled_from([1, 2, 3, 4, 8])
ORDERS = st.sampled_from(["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"]) | st.permutations(["tp", "cp", "ep", "dp", "pp"]).map(
    "-".join
)


def language(world_size, **settings):
    return RankMap.of(ParallelSettings(**settings), world_size).grids["language"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(tp=SIZES, cp=SIZES, pp=SIZES, dp=st.sampled_from([1, 2, 3, 4, 16, 64]), order=ORDERS, data=st.data())
def test_groups_equal_megatron_s(tp, cp, pp, dp, order, data):
    size = tp * cp * pp * dp
    assume(size <= 1024)
    ep = data.draw(st.sampled_from([n for n in range(1, 9) if dp * cp % n == 0]))
    dense = RankGenerator(tp=tp, ep=1, dp=dp, pp=pp, cp=cp, order=order)
    expert = RankGenerator(tp=tp, ep=ep, dp=dp * cp // ep, pp=pp, cp=1, order=order)
    layout = {"order": order, "language": {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "sequence_parallel": tp > 1}}
    agree = sorted(dense.get_ranks("pp")) == sorted(expert.get_ranks("pp"))
    if ep > 1 and not agree:
        with pytest.raises(LayoutError, match="other pipeline groups"):
            language(size, **layout)
        return

    grid = language(size, **layout)
    for name, token in DENSE.items():
        assert grid.groups(name) == dense.get_ranks(token), name
    # With ep 1 the experts are split like any other layer, which is Megatron's arrangement when tp comes first.
    for name, token in EXPERT.items() if ep > 1 or (agree and order.startswith("tp")) else ():
        assert sorted(grid.groups(name)) == sorted(expert.get_ranks(token)), name
    assert grid.groups("embd") == [sorted({ranks[0], ranks[-1]}) for ranks in dense.get_ranks("pp")]
    assert grid.groups("pos_embd") == [ranks[:1] for ranks in dense.get_ranks("pp")]
    for axis in ("tp", "cp", "dp", "pp", "ep"):
        for ranks in (expert if axis == "ep" else dense).get_ranks(axis):
            assert [grid.coordinates(rank)[axis] for rank in ranks] == list(range(len(ranks)))


@pytest.mark.parametrize(
    ("size", "pp", "dp_last", "pipeline", "replicas"),
    [
        (8, 2, False, [0, 4], [0, 2]),
        (8, 2, True, [0, 2], [0, 4]),
        (16, 4, False, [0, 4, 8, 12], [0, 2]),
        (16, 4, True, [0, 2, 4, 6], [0, 8]),
    ],
)
def test_both_named_orders(size, pp, dp_last, pipeline, replicas):
    grid = language(size, use_tp_pp_dp_mapping=dp_last, language={"tp": 2, "pp": pp})
    assert (grid.groups("pp")[0], grid.groups("dp")[0]) == (pipeline, replicas)


def test_optimizer_instances_split_the_replicas():
    grid = Grid(range(8), tp=2, optimizer_instances=2)
    assert grid.groups("intra_dp_cp") == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert grid.groups("inter_dist_opt") == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert grid.groups("intra_dist_opt") == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_every_rank_of_a_large_job_has_its_own_place():
    grid = language(16384, language={"tp": 8, "pp": 16, "cp": 2})
    assert len({tuple(grid.coordinates(rank).values()) for rank in grid.ranks}) == math.prod((8, 16, 2, 64))


SHAPES = {"language": ModuleShape(4, {"num_attention_heads": 12}, kv_heads=4, experts=4)}
SEPARATE = {"placement": "separate"}
SP = {"sequence_parallel": True}


@pytest.mark.parametrize(
    ("size", "layout", "cause", "way_out"),
    [
        (
            3,
            {"language": {"tp": 2, "pp": 2, **SP}},
            r"multiple of 4 ranks \(tp 2 x pp 2\), but the job has 3",
            "--nproc 4",
        ),
        (2, {"language": {"dp": 4}}, "needs 4 ranks", "parallel.language.dp=2"),
        (8, {"language": {"tp": 8, **SP}}, "tp 8 does not divide num_attention_heads", "parallel.language.tp=4"),
        (3, {"language": {"tp": 3, **SP}}, "neither divides num_query_groups", "parallel.language.tp=1"),
        (8, {"language": {"pp": 8}}, "only 4 layers", "parallel.language.pp=4"),
        (1, {"language": {"vpp": 2}}, "pp is 1", "parallel.language.vpp=1"),
        (1, {"language": SP}, "does nothing with tp 1", "sequence_parallel=false"),
        (2, {"language": {"tp": 2}}, "in a model with experts", "sequence_parallel=true"),
        (3, {"language": {"ep": 2}}, r"does not divide 3 \(dp 3 x cp 1\)", "--nproc 4"),
        (4, {"use_tp_pp_dp_mapping": True, "language": {"ep": 2, "pp": 2}}, "other pipeline groups", "ep=1"),
        (
            4,
            {"language": {"tp": 2, "pp": 2, **SP}, "encoders": {"image": SEPARATE}},
            "but 3 are left after parallel.encoders.image takes 1 of 4",
            "--nproc 5",
        ),
        (1, {"encoders": {"image": SEPARATE}}, "needs 1 rank", "parallel.encoders.image=null"),
        (3, {"encoders": {"image": {"placement": "colocated", "tp": 2}}}, "does not fill", "image.tp=1"),
        (2, {"encoders": {"image": {"placement": "colocated", "pp": 2}}}, "has no pipeline", "image.pp=1"),
        (3, {"language": {"pp": 2, "vpp": 2}, "encoders": {"image": SEPARATE}}, "vpp 2", "vpp=1"),
        (2, {"data_parallel": "torch_fsdp2", "encoders": {"image": SEPARATE}}, "does not work with", "=ddp|=null"),
        (2, {"order": "tp-pp"}, "leaves out dp", "order=tp-cp-ep-dp-pp"),
        (2, {"data_parallel": "torch_fsdp2", "language": {"pp": 2}}, "does not work with", "pp=1"),
        (2, {"create_all_gather_group": True}, "does nothing under ddp", "create_all_gather_group=false"),
        (1, {"create_all_gather_group": True, "data_parallel": "megatron_fsdp"}, "dp x cp is 1", "--nproc 2"),
        (2, {"num_distributed_optimizer_instances": 2}, "needs parallel.data_parallel", "instances=1"),
    ],
)
def test_a_refusal_gives_the_cause_and_a_way_out(size, layout, cause, way_out):
    with pytest.raises(LayoutError, match=f"{cause}.*\nRun with .*({way_out})"):
        RankMap.of(ParallelSettings(**layout), size, SHAPES)
