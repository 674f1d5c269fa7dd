"""Runs' curves and settings as one HTML page, which needs no scripts and no network."""

import io
import warnings
from collections.abc import Sequence
from importlib.resources import files
from statistics import median
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mimotrain.pretrain.terminal import printable
from mimotrain.pretrain.views.logged_run import LoggedRun

_TITLES = {
    "loss": "Loss",
    "valid_loss": "Held-out loss",
    "valid_accuracy": "Held-out accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "global_batch_size": "Batch size",
    "samples_per_s": "Throughput, samples per second",
    "tokens_per_s": "Throughput, tokens per second",
    "mfu": "Share of the peak rate (MFU)",
    "peak_memory_gb": "Peak memory, GB",
}
_TIMES = {"compute_time_s": "compute time", "wait_time_s": "wait time"}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
# Runs that differ only in layout have the same curves, so colour alone would hide all but the last.
_DASHES = ((), (4, 3), (1, 2), (6, 2, 1, 2))


def page(runs: Sequence[LoggedRun]) -> str:
    """Returns the HTML of the report: a summary, a chart for each metric, and the settings."""
    logged = dict.fromkeys(name for run in runs for name in run.curves)
    titles = {name: title for name, title in _TITLES.items() if name in logged}
    for name in logged:
        module, _, kind = name.rpartition("/")
        if kind in _TIMES:
            titles[name] = f"{module}: {_TIMES[kind]}, seconds"
    keys = [key for key in dict.fromkeys(key for run in runs for key in run.settings) if key != "output_dir"]
    settings = {key: [_shown(run.settings.get(key)) for run in runs] for key in keys}
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    return template.render(
        runs=[_summary(run) | _style(number) for number, run in enumerate(runs)],
        charts={title: _chart(runs, name) for name, title in titles.items()},
        differing={key: values for key, values in settings.items() if len(set(values)) > 1},
        common={key: values[0] for key, values in settings.items() if len(set(values)) == 1},
    )


def _shown(value: object) -> str:
    return "" if value is None else printable(str(value))


def _style(number: int) -> dict[str, Any]:
    return {"colour": _COLOURS[number % len(_COLOURS)], "dashes": _DASHES[number % len(_DASHES)]}


def _summary(run: LoggedRun) -> dict[str, Any]:
    last = [run.curves.get(name) for name in ("loss", "valid_loss", "valid_accuracy")]
    rates = run.curves.get("samples_per_s")
    steps = max(max(curve) for curve in run.curves.values())
    figures = [f"{steps:,.0f}", *(f"{curve[max(curve)]:.4f}" if curve else "" for curve in last)]
    return {"name": run.name, "figures": [*figures, f"{median(rates.values()):,.1f}" if rates else ""]}


def _chart(runs: Sequence[LoggedRun], name: str) -> str:
    figure = Figure(figsize=(5, 2.8), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        if name in run.curves and (curve := run.curves[name].outline()):
            style = _style(number)
            line = {"color": style["colour"], "linestyle": (0, style["dashes"]), "linewidth": 1.5}
            axes.plot(*zip(*curve, strict=True), **line, marker="o" if len(curve) < 12 else "", markersize=4)
    if name not in ("loss", "valid_loss"):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
