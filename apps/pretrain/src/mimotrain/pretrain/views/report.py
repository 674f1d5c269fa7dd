"""Runs' curves and settings as one HTML page, which needs no scripts and no network."""

import io
import re
import warnings
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mimotrain.pretrain.terminal import printable
from mimotrain.pretrain.views.logged_run import LoggedRun

_TITLES = {
    "loss": "Loss",
    "valid_loss": "Held-out loss",
    "valid_accuracy": "Held-out accuracy",
    "reward_accuracy": "Pairs whose chosen answer has the higher reward",
    "valid_reward_accuracy": "Held-out pairs whose chosen answer has the higher reward",
    "reward_margin": "Reward margin",
    "valid_reward_margin": "Held-out reward margin",
    "cross_entropy": "Cross-entropy",
    "valid_cross_entropy": "Held-out cross-entropy",
    "load_balancing_loss": "Balancing loss of the experts",
    "router_z_loss": "Z-loss of the routers",
    "max_expert_load": "Load of the busiest expert, against the mean",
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
    titles: dict[str, str] = {}
    for metric, title in _TITLES.items():
        if metric in logged:
            titles[metric] = title
        for name in sorted(logged):
            if name.startswith(f"{metric}/"):
                titles[name] = f"{title}: {name.partition('/')[2]}"
    for name in logged:
        module, _, kind = name.rpartition("/")
        if kind in _TIMES:
            titles[name] = f"{module}: {_TIMES[kind]}, seconds"
    keys = [key for key in dict.fromkeys(key for run in runs for key in run.settings) if key != "output_dir"]
    settings = {key: [_shown(run.settings.get(key)) for run in runs] for key in keys}
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    return template.render(
        runs=[
            _summary(run) | _style(number) | {"deviation": _deviation(run, runs[0]) if number else ""}
            for number, run in enumerate(runs)
        ],
        examples=_examples(runs),
        charts={printable(title): _chart(runs, name) for name, title in titles.items()},
        differing={key: values for key, values in settings.items() if len(set(values)) > 1},
        common={key: values[0] for key, values in settings.items() if len(set(values)) == 1},
    )


def _shown(value: object) -> str:
    return "" if value is None else printable(str(value))


def _style(number: int) -> dict[str, object]:
    return {"colour": _COLOURS[number % len(_COLOURS)], "dashes": _DASHES[number % len(_DASHES)]}


def _summary(run: LoggedRun) -> dict[str, object]:
    def last(name: str, form: str) -> str:
        return format(run.curves[name].readings[-1], form) if name in run.curves else ""

    rates, ranks = run.curves.get("samples_per_s"), run.curves.get("ranks")
    per_rank = ""
    if rates and ranks:
        _, at_rates, at_ranks = np.intersect1d(rates.steps, ranks.steps, assume_unique=True, return_indices=True)
        per_rank = f"{np.median(rates.readings[at_rates] / ranks.readings[at_ranks]):,.1f}"
    figures = [
        last("ranks", ",.0f"),
        _layout(run),
        f"{max(curve.steps[-1] for curve in run.curves.values()):,.0f}",
        *(last(name, ".4f") for name in ("loss", "valid_loss", "valid_accuracy")),
        f"{np.median(rates.readings):,.1f}" if rates else "",
        per_rank,
    ]
    return {"name": run.name, "figures": figures, "weights_hash": printable(run.weights_hash)}


def _layout(run: LoggedRun) -> str:
    """Returns the axes that the run's settings split, module by module, and its wrapper."""
    modules: dict[str, list[str]] = {"language": []}
    for key, value in run.settings.items():
        found = re.fullmatch(r"parallel\.(?:encoders\.)?(.+)\.(placement|tp|cp|ep|pp|vpp|dp)", key)
        if found and value not in (None, "1"):
            modules.setdefault(found[1], []).append(str(value) if found[2] == "placement" else f"{found[2]} {value}")
    parts = [" ".join([name, *axes]) for name, axes in modules.items() if axes]
    return printable("; ".join(filter(None, [*parts, _shown(run.settings.get("parallel.data_parallel"))])))


def _deviation(run: LoggedRun, first: LoggedRun) -> str:
    """Returns the largest relative difference between two runs' losses, and its step."""
    if not ((ours := run.curves.get("loss")) and (theirs := first.curves.get("loss"))):
        return ""
    steps, at_ours, at_theirs = np.intersect1d(ours.steps, theirs.steps, assume_unique=True, return_indices=True)
    if not len(steps):
        return ""
    expected = theirs.readings[at_theirs]
    deviations = np.abs(ours.readings[at_ours] - expected) / np.abs(expected).clip(min=1e-30)
    return f"{deviations.max():.1e} at step {steps[deviations.argmax()]:,.0f}" if deviations.any() else "0"


def _examples(runs: Sequence[LoggedRun]) -> list[dict[str, object]]:
    """Returns the held-out examples, each once, with the answer of every run that has it."""
    keys = "record", "picture", "prompt", "expected"
    answers: dict[tuple[str, ...], list[object]] = {}
    for run in runs:
        for each in run.examples:
            answer = {"run": run.name, "text": _shown(each.get("answer")), "whole": each.get("whole", True)}
            answers.setdefault(tuple(_shown(each.get(key)) for key in keys), []).append(answer)
    return [dict(zip(keys, example, strict=True)) | {"answers": given} for example, given in answers.items()]


def _chart(runs: Sequence[LoggedRun], name: str) -> str:
    figure = Figure(figsize=(5, 2.8), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        if name in run.curves and (curve := run.curves[name].outline()):
            style, marker = _style(number), "o" if len(curve) < 12 else ""
            steps, readings = zip(*curve, strict=True)
            axes.plot(steps, readings, color=style["colour"], ls=(0, style["dashes"]), lw=1.5, marker=marker, ms=4)
    if name.partition("/")[0] not in ("loss", "valid_loss") and not name.endswith(("margin", "cross_entropy")):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]
