"""The stage runner of tools/gpu-check loses no result to a stage that goes wrong."""

import json
import runpy
from pathlib import Path

run_stages = runpy.run_path(str(Path(__file__).parents[2] / "tools/gpu_check/runner.py"))["run_stages"]


def stage(figure, then):
    return ["sh", "-c", f"""echo '{{"figure": {figure}}}' > "$0"; echo line {figure}; {then}"""]


def test_stages_go_on_after_a_failure_and_their_results_add_up(tmp_path):
    results = tmp_path / "results.json"
    assert run_stages({"earlier": stage(1, "true"), "fails": stage(0, "true")}, results, limit_s=60)
    assert not run_stages({"fails": stage(2, "false"), "next": stage(3, "true")}, results, limit_s=60)
    assert not run_stages({"hangs": stage(4, "sleep 600")}, results, limit_s=1)
    assert {name: (found["status"], found["figure"]) for name, found in json.loads(results.read_text()).items()} == {
        "earlier": ("passed", 1),
        "fails": ("failed", 2),
        "next": ("passed", 3),
        "hangs": ("timed out", 4),
    }
    assert (tmp_path / "results.fails.log").read_text() == "line 2\n"
