"""Every Python example in the manual runs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from mimotrain.pgroups.testing import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md"), *ROOT.glob("apps/*/README.md")]
EXAMPLES = {
    f"{page.relative_to(ROOT)}-{number}": code
    for page in sorted(PAGES)
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def run_script(script):
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(tmp_path, name):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    if "run_ranks" in EXAMPLES[name]:
        subprocess.run([sys.executable, script], check=True, timeout=300)
    else:
        run_ranks(run_script, 1, script)
