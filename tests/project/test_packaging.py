import tomllib
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def test_the_extra_for_transformer_engine_brings_its_core_library():
    bundle, app = (project(folder)["project"]["optional-dependencies"] for folder in (ROOT, ROOT / "apps/pretrain"))
    assert bundle == app
    (ours,) = map(Requirement, bundle["te"])
    theirs = next(r for r in map(Requirement, requires("megatron-core")) if r.name == ours.name)
    assert ours.extras == theirs.extras


def test_the_bundle_holds_every_member_and_needs_what_they_need():
    members = [path.parent for path in (*ROOT.glob("packages/*/pyproject.toml"), *ROOT.glob("apps/*/pyproject.toml"))]
    needed = {d for member in members for d in project(member)["project"]["dependencies"]}
    assert set(project(ROOT)["project"]["dependencies"]) == {d for d in needed if not d.startswith("mimotrain-")}
    bundled = project(ROOT)["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    assert {ROOT / path for path in bundled} == {member / "src/mimotrain" for member in members}
