"""The package as users get it. The installs take torch and the rest from this environment."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"sparse_dispatch": "", "lowering": "lowering", "csrc": "csrc"}  # and where they go in the package


def sources():
    return {
        Path(place, path.relative_to(ROOT / folder))
        for folder, place in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }


def test_pyproject_lists_every_source():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = [
        (name, x) for name in settings["packages"] for x in ["*.py", *settings["package-data"].get(name, ())]
    ]
    globs = [str(Path("/", *name.split(".")[1:], x)) for name, x in patterns]
    assert [path for path in sources() if not any(map(Path("/", path).match, globs))] == []


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("route", "example"), [("wheel", "deploy.py gat.pt2"), ("git", "potential.py --steps 3 --side 4")]
)
def test_the_examples_run_outside_the_checkout(tmp_path, route, example):
    checkout, site, work = (tmp_path / name for name in ("checkout", "site", "work"))
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, checkout / folder, True, shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, checkout)
        (source,) = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *command.split(), cwd=checkout)
        source = f"git+{checkout.as_uri()}"
    run(*pip, "install", *offline, "--target", site, source)
    shutil.rmtree(checkout)
    assert [path for path in sources() if not (site / "sparse_dispatch" / path).is_file()] == []

    shutil.copytree(ROOT / "examples", work)
    outside = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "from sparse_dispatch.lowering.sources import CSRC; print(CSRC)"
    assert run(sys.executable, "-c", where, **outside).strip() == str(site / "sparse_dispatch" / "csrc")
    assert run(sys.executable, *example.split(), **outside)
