"""A command starts without needless work, and no wait is silent."""

import io
import json
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from commands import run
from harness import make_job

from mimotrain.mimo_models import reporting_downloads
from mimotrain.mimo_models.huggingface.files import find_file
from mimotrain.pgroups.testing import run_ranks
from mimotrain.pretrain import activity

SMALL = "model.language.num_layers=1", "batch.global_batch_size=2", "train.train_iters=2"
WATCHED_RUN = """
import atexit, gc, json, sys
from mimotrain.pretrain.cli import main

def tell():
    searched = len(gc.get_objects()) / gc.get_freeze_count()
    print(json.dumps({"modules": list(sys.modules), "searched": searched}))
    print("Python is still heard", file=sys.stderr)

atexit.register(tell)
sys.exit(main())
"""


def test_a_run_loads_no_compiler_and_no_wandb_and_searches_no_library_for_garbage(tmp_path):
    result = run("train", make_job(tmp_path), *SMALL, cwd=tmp_path, program=["-c", WATCHED_RUN], cold=True)
    at_exit = json.loads(result.stdout.splitlines()[-1])
    assert not {"torch._inductor.compile_fx", "torch._inductor.lowering", "wandb"} & {*at_exit["modules"]}
    assert at_exit["searched"] < 0.5
    assert result.stderr == "Python is still heard\n"


LAST_WORDS = """
import atexit, gc, os, sys
from types import SimpleNamespace
from mimotrain.pretrain.commands.libraries import lasting_objects

atexit.register(lambda: os.write(2, b"NCCL has a complaint, with %d objects frozen" % gc.get_freeze_count()))
with lasting_objects():
    sys.modules.update(triton=SimpleNamespace(), torch=SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: 1)))
"""


def test_on_a_gpu_native_libraries_are_heard_to_the_end():
    result = subprocess.run([sys.executable, "-c", LAST_WORDS], capture_output=True, text=True, check=True)
    assert result.stderr == "NCCL has a complaint, with 0 objects frozen"


def test_the_first_line_comes_before_any_library():
    blocked = "sys.modules.update(dict.fromkeys(['torch', 'pydantic', 'rich', 'numpy']))"
    program = f"import sys; {blocked}; from mimotrain.pretrain.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "train", "smolvlm"], capture_output=True, text=True)
    assert result.stderr.startswith("... Starting mimotrain train\n") and "ModuleNotFoundError" in result.stderr


def test_the_launcher_and_rank_0_alone_say_that_they_start(tmp_path):
    result = run("train", make_job(tmp_path), *SMALL, "data.valid=null", "--nproc", 2, cwd=tmp_path)
    assert [line for line in result.progress if "Starting" in line] == ["Starting mimotrain train", "Starting 2 ranks"]


class Stream(io.StringIO):
    """Lets a test wait until something has been shown."""

    def __init__(self, terminal):
        super().__init__()
        self.isatty, self._written = lambda: terminal, threading.Condition()

    def write(self, text):
        with self._written:
            self._written.notify_all()
            return super().write(text)

    def wait_for(self, text):
        with self._written:
            assert self._written.wait_for(lambda: text in self.getvalue(), 60), self.getvalue()


@pytest.mark.parametrize("terminal", [False, True])
def test_work_is_a_bar_on_a_terminal_and_lines_in_a_log(monkeypatch, capsys, terminal):
    monkeypatch.setattr("os.environ", {"TERM": "xterm"})
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
    monkeypatch.setattr(activity, "FIRST_LINE_S", 0)
    monkeypatch.setattr(activity, "LATER_LINES_S", 0.01)
    with activity.activity("Opening \x1b[2J") as work:
        stream.wait_for(r"Opening \x1b[2J (0:0")
        work.report("Reading", 1500, 2000)
        stream.wait_for("Reading: 1,500 of 2,000 (0:0")
        print("a result")
    assert capsys.readouterr().out == "a result\n"
    assert ("━" in stream.getvalue()) == terminal
    assert terminal or re.fullmatch(r"(\.\.\. [ -~]+\n)+", stream.getvalue())


def stages_of(*commands):
    """Runs commands, and returns the last state of each stage that this rank would show."""
    from commands import _captured

    stages = {}

    def noting(work, name, value):
        vars(work)[name] = value
        stages.setdefault(id(work), (work, {}))[1][work.what] = work.done, work.total

    def show(work, console, over):
        shown.append(work)

    shown = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(activity.Activity, "__setattr__", noting)
        patch.setattr(activity, "_write_lines", show)
        for arguments in commands:
            status, output = _captured([str(argument) for argument in arguments])
            assert status == 0, output
    return {what: counts for work in shown for what, counts in stages[id(work)][1].items()}


def test_each_long_stage_counts_its_work(tmp_path):
    job, folder = make_job(tmp_path), tmp_path / "run"
    train = "train", job, *SMALL, "train.exit_interval=1", f"data.cache_dir={tmp_path}/index"
    generate = "--generate", "--max-new-tokens=1", "--predictions", tmp_path / "answers.jsonl"
    commands = train, train, ("eval", folder, *generate), ("generate", folder, "--prompt=Hi", "--max-new-tokens=3")
    [stages] = run_ranks(stages_of, 1, *commands, ("export", folder, tmp_path / "out"), reuse=True)
    expected = {
        "Indexing records": (11, 0),
        "Loading the checkpoint's weights, MB": (1, 1),
        "Loading the optimizer's state, MB": (1, 1),
        "Evaluating samples": (11, 11),
        "Generating answers": (10, 11),
        "Generating tokens": (3, 3),
    }
    assert {what: stages.get(what) for what in expected} == expected
    assert {"Taking the first step", "Saving step 2", "Writing the files"} <= stages.keys()
    assert min(stages["Exporting tensors"]) > 20

    pretrained = f"model.from_pretrained={tmp_path}/out"
    [stages] = run_ranks(stages_of, 1, ("eval", job, *SMALL, pretrained), reuse=True)
    assert stages[f"Loading language from {tmp_path}/out, million parameters"] == (1, 0)


def test_other_ranks_show_nothing(tmp_path):
    first, second = run_ranks(stages_of, 2, ("eval", make_job(tmp_path), *SMALL), reuse=True)
    assert first["Evaluating samples"] == (11, 11) and not second


class Hub(BaseHTTPRequestHandler):
    """Has one file, under every name."""

    size = 25_000_000

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"Content-Length": self.size, "ETag": "a" * 40, "X-Repo-Commit": "b" * 40}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(bytes(self.size))


def test_a_download_reports_its_megabytes(tmp_path, monkeypatch):
    import huggingface_hub

    reports = []
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **local))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        with reporting_downloads(lambda *report: reports.append(report)):
            assert find_file("a/model", "model.safetensors").stat().st_size == Hub.size
        server.shutdown()
    assert reports[-1] == ("Downloading a/model/model.safetensors, MB", 25, 25) and 0 < reports[0][1] < 25
