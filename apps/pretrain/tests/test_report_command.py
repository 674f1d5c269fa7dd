import json
import re

import pytest

from mimotrain.pretrain.cli import main


def write_run(folder, losses, tp):
    folder.mkdir()
    lines = [{"step": step, "loss": loss, "image/compute_time_s": 0.1} for step, loss in enumerate(losses, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "config.yaml").write_text(f"seed: 7\nparallel: {{language: {{tp: '{tp}'}}}}\n")
    return str(folder)


def test_runs_are_overlaid_and_their_text_stays_text(tmp_path, capsys):
    runs = [write_run(tmp_path / "a", [3, 2, None], 1), write_run(tmp_path / "<b>$x$", [3, 1.25], "<script>")]
    with open(tmp_path / "a/metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    assert main(["report", *runs, "-o", str(tmp_path / "out/page.html")]) == 0
    assert "line 4" in capsys.readouterr().err
    page = (tmp_path / "out/page.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;b&gt;$x$" in page
    assert not re.search(r"(src|href)=\"(?!#|data:)", page)
    differing = page.partition("Settings that differ")[2].partition("Curves")[0]
    assert "parallel.language.tp<td>1<td>&lt;script&gt;" in differing and "seed" not in differing
    charts = dict(re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", page, re.DOTALL))
    assert list(charts) == ["Loss", "image: compute time, seconds"]
    assert "#0072b2" in charts["Loss"] and "#d55e00" in charts["Loss"] and "<td>1.2500" in page


def test_layouts_deviation_named_losses_hashes_and_examples_are_shown(tmp_path):
    for name, ranks, last in (("a", 1, 2.0), ("b", 4, 2.002)):
        write_run(tmp_path / name, [], ranks)
        lines = [{"step": 1, "loss": 3}, {"step": 2, "loss": last, "loss/charts": 1, "weights_hash": f"{name}1"}]
        lines = [json.dumps(line | {"ranks": ranks, "samples_per_s": 10}) for line in lines]
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(lines))
        example = {
            "record": "r",
            "prompt": "Q",
            "expected": "A cat",
            "answer": "<The",
            "whole": False,
            "picture": "AA==",
        }
        (tmp_path / name / "held-out-examples.json").write_text(json.dumps({"examples": [example]}))
    assert main(["report", str(tmp_path / "a"), str(tmp_path / "b"), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "<td>4<td>language tp 4<td>2<td>2.0020<td><td><td>10.0<td>2.5<td>1.0e-03 at step 2<td><code>b1" in page
    assert "Loss: charts" in page and page.count("base64,AA==") == 1
    assert page.count("&lt;The</b> <span>(only up to its first mistake)") == 2


@pytest.mark.parametrize(("arguments", "cause"), [([], "output_dir"), (["-o", "metrics.jsonl"], ".html")])
def test_mistakes_are_named(tmp_path, capsys, arguments, cause):
    assert main(["report", str(tmp_path), *arguments]) == 2
    assert cause in capsys.readouterr().err
