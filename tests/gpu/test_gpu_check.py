"""tools/gpu-check packs what it needs, and loses no result to a stage that goes wrong."""

import json
import runpy
import subprocess
from pathlib import Path

from packaging.requirements import Requirement
from PIL import Image

ROOT = Path(__file__).parents[2]
run_stages = runpy.run_path(str(ROOT / "tools/gpu_check/runner.py"))["run_stages"]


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


def test_fla_s_wheel_is_packed_with_what_it_imports(tmp_path, monkeypatch):
    def download(command, check):
        for requirement in command[command.index("--dest") + 2 :]:
            if not requirement.startswith("--"):
                name = Requirement(requirement).name.replace("-", "_")
                Path(command[command.index("--dest") + 1], f"{name}-1-py3-none-any.whl").touch()

    monkeypatch.setattr(subprocess, "run", download)
    runpy.run_path(str(ROOT / "tools/gpu_check/wheels.py"))["pack"](ROOT / "pyproject.toml", tmp_path)
    assert {path.name.split("-")[0] for path in tmp_path.iterdir()} >= {"fla_core", "einops", "megatron_core"}


def test_the_images_of_qwen_s_stage_differ_in_size(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from benchmark.workload import Workload
    from gpu_check.mixed_sizes import with_mixed_sizes

    overrides = dict(each.split("=") for each in with_mixed_sizes(Workload.standard(tmp_path, tiny=True)).overrides)
    records = json.loads(Path(overrides["data.train"]).read_text())
    assert len({Image.open(tmp_path / record["image"]).size for record in records}) == len(records) > 1
