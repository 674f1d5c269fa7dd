"""`performance.profile_steps`."""

import gzip
import json
import os

from commands import call
from harness import assert_bitwise, joined, make_job, parallel, train

SMALL = "model.language.num_layers=2 batch.global_batch_size=2 data.valid=null"


def test_every_rank_profiles_the_steps_that_a_resume_names_and_no_bit_changes(tmp_path):
    job, overrides = make_job(tmp_path), f"{SMALL} numerics=bitwise"
    first = train(job, f"{overrides} train.exit_interval=2", output="run")
    second = train(job, f"{overrides} {parallel('pp=2')} performance.profile_steps=[2,3,9]", 2, output="run")
    assert_bitwise(joined(first, second), train(job, overrides))

    folder = tmp_path / "run/profile/step-3"
    assert [step.profile for step in second.steps] == [folder, None] and os.listdir(folder.parent) == ["step-3"]
    assert [line.partition("profile_steps ")[2] for line in second.summary if line.startswith("warning: perf")] == [
        "[2] will not be profiled: the run resumes after step 2.",
        "[9] will not be profiled: the run ends at step 4.",
    ]
    for rank in range(2):
        events = json.loads(gzip.decompress((folder / f"trace-rank-{rank}.json.gz").read_bytes()))["traceEvents"]
        rows = [line.split(maxsplit=3) for line in (folder / f"kernels-rank-{rank}.txt").read_text().splitlines()[4:]]
        times = [float(row[1].replace(",", "")) for row in rows]
        assert len(rows) == 25 and times == sorted(times, reverse=True)
        assert {row[3] for row in rows} <= {event.get("name") for event in events}


def test_a_run_says_where_a_profile_is_or_why_there_is_none(tmp_path):
    job, folder = make_job(tmp_path), tmp_path / "run/profile"
    folder.mkdir(parents=True)
    (folder / "step-1").touch()
    status, output = call("train", job, *SMALL.split(), "performance.profile_steps=[1,2]")
    assert status == 0 and f"warning: step 1: cannot write its profile to {folder}/step-1: File exists" in output
    assert f"step 2: its trace and top kernels are in {folder}/step-2\n" in output
