"""Runs `mimotrain` and torchrun in processes of their own."""

import contextlib
import io
import logging
import multiprocessing
import multiprocessing.connection
import os
import re
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from mimotrain.pgroups.testing import process_context, run_ranks

MIMOTRAIN = ["-m", "mimotrain.pretrain"]
_PROGRESS = re.compile(r"^\.\.\. (.*)\n", re.MULTILINE)
_ON_THIS_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Command:
    """A running `python PROGRAM ARGUMENTS`, in a session of its own. Leaving its `with` block kills it.

    Unless it is `cold`, the command and the ranks that it launches are forked with torch and megatron-core imported,
    which saves each of them ten seconds. Their parents, signals, environments and exit statuses are the usual ones.
    """

    def __init__(self, *arguments, cwd, program=MIMOTRAIN, environment=(), cold=False):
        self.words = [*program, *map(str, arguments)]
        self._folder = Path(tempfile.mkdtemp(prefix="output-", dir=os.environ["MIMOTRAIN_TEST_CACHE"]))
        for name in ("stdout", "stderr"):
            (self._folder / name).touch()
        environment = os.environ | _ON_THIS_CPU | dict(environment)
        self.process = process_context().Process(target=_start, args=(self.words, environment, cwd, self._folder, cold))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()  # Ranks follow their launcher.
        self.process.join()

    def __repr__(self):
        return f"python {' '.join(self.words)}\nstatus: {self.status}\nstdout:\n{self.stdout}\nstderr:\n{self.stderr}"

    @property
    def status(self):
        return self.process.exitcode

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    @property
    def stderr(self):
        """Without the lines on progress, whose number depends on the machine's speed."""
        return _PROGRESS.sub("", (self._folder / "stderr").read_text())

    @property
    def progress(self):
        return _PROGRESS.findall((self._folder / "stderr").read_text())

    def ranks(self):
        """Returns the process ids of the ranks, in their order."""
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return sorted(int(pid) for path in lists for pid in path.read_text().split())

    def wait_for(self, text, timeout=300):
        deadline = time.monotonic() + timeout
        while text not in self.stdout:
            assert self.status is None and time.monotonic() < deadline, f"no {text!r} from {self}"
            time.sleep(0.01)


def finish(*commands, status=0, timeout=300):
    """Waits for the commands. As soon as one ends with another status, fails with the output of all of them."""
    deadline = time.monotonic() + timeout
    while True:
        statuses = {command: command.status for command in commands}
        if set(statuses.values()) == {status}:
            return
        if set(statuses.values()) - {None, status} or time.monotonic() > deadline:
            raise AssertionError("\n\n".join([f"wanted status {status} within {timeout} s", *map(repr, commands)]))
        running = [command.process.sentinel for command, found in statuses.items() if found is None]
        multiprocessing.connection.wait(running, deadline - time.monotonic())


def run(*arguments, status=0, **options):
    """Runs a command to its end, which must have this `status`."""
    with Command(*arguments, **options) as command:
        finish(command, status=status)
    return command


@contextlib.contextmanager
def torchrun():
    """Reserves a port, and yields a function that gives the `program` of a torchrun which uses it.

    A port that is let go before torchrun listens on it can meanwhile be given to any other socket, and gloo opens
    hundreds. Linux gives none a port that is bound, yet lets torchrun listen on it if both set SO_REUSEADDR.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={reservation.getsockname()[1]}"]
        yield lambda *options: ["-m", "torch.distributed.run", *address, *options, *MIMOTRAIN]


def call(*arguments):
    """Calls the command line's `main` on a rank that is already running, and returns its status and output."""
    return run_ranks(_captured, 1, [str(argument) for argument in arguments], timeout=600, reuse=True)[0]


def _captured(arguments):
    from mimotrain.pretrain.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return main(arguments), _PROGRESS.sub("", output.getvalue())


def _start(words, environment, cwd, folder, cold):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    os.chdir(cwd)
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), number)
        setattr(sys, name, os.fdopen(number, "w", buffering=1, closefd=False))
    if cold:
        os.setsid()
        os.execve(sys.executable, [sys.executable, *words], environment)
    SubprocessHandler._popen = lambda handler, words, environment: _ForkedRank(words, environment)
    _run_module(words, environment)


def _run_module(words, environment):
    """Does what `python -m` does, in a process that starts with its parent's state."""
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    logging.disable(logging.NOTSET)
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    sys.argv = list(words[words.index("-m") + 1 :])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


class _ForkedRank:
    """Stands in for the `subprocess.Popen` with which torch's launcher starts a rank."""

    def __init__(self, words, environment):
        self._process = multiprocessing.get_context("fork").Process(target=_run_module, args=(words, environment))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
