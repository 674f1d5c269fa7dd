"""Fetches and unpacks the packages that a usual GPU image lacks."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

LIMIT_MB = 40
_WITH_DEPENDENCIES = ["filelock", "omegaconf", "pydantic", "soundfile", "soxr"]
# The image's own copies stay, because its other packages were built for them.
_ON_THE_IMAGE = ["numpy", "pyyaml"]
_LIGER = "liger-kernel==0.8.7"
_TARGET = [
    "--only-binary=:all:",
    "--python-version=3.12",
    "--implementation=cp",
    "--platform=manylinux2014_x86_64",
    *(f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 36)),
]


def pack(pyproject: Path, folder: Path) -> float:
    """Replaces the wheels in `folder` with ones in the project's ranges, and returns their size in MB."""
    project = tomllib.loads(pyproject.read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["fla"]]
    # Without their markers, which pip would judge by the machine that packs.
    required = {re.split(r"[^\w-]", line)[0]: line.partition(";")[0] for line in lines}
    with tempfile.TemporaryDirectory() as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", *_TARGET, "--dest", scratch]
        subprocess.run([*download, *(required[name] for name in _WITH_DEPENDENCIES)], check=True)
        # The first three would bring torch, in some versions at least. einops is all else that fla-core needs.
        alone = [required["megatron-core"], required["fla-core"], _LIGER, "einops"]
        subprocess.run([*download, "--no-deps", *alone], check=True)
        wheels = [path for path in Path(scratch).iterdir() if path.name.split("-")[0].lower() not in _ON_THE_IMAGE]
        if (size := sum(path.stat().st_size for path in wheels) / 1e6) >= LIMIT_MB:
            sys.exit(f"The wheels take {size:.0f} MB, and must stay under {LIMIT_MB}.")
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for path in wheels:
            shutil.copy(path, folder)
    return size


def unpack(folder: Path, site: Path) -> None:
    """Makes the wheels in `folder` importable from `site`."""
    for path in folder.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site)
