"""What `--quick` leaves out."""

import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import quick


def test_every_name_is_that_of_a_test():
    tests = {
        (path.stem.removeprefix("test_"), name)
        for path in Path(__file__).parent.rglob("test_*.py")
        for name in re.findall(r"(?m)^def test_(\w+)", path.read_text())
    }
    assert {(module, name) for module, names in quick.CASES.items() for name in names} - tests == set()
    assert set(quick.CASES) >= quick.DRAWN


@pytest.mark.parametrize(("module", "is_drawn"), [("opinfo", True), ("on_gpu", False)])
def test_the_seed_draws_only_from_opinfo(module, is_drawn):
    fields = {"path": Path(f"test_{module}.py"), "originalname": "test_against_dense"}
    items = [mock.Mock(**fields, get_closest_marker=lambda _: None) for _ in range(100)]
    first, again, other = (set(items) - quick.left_out(items, seed) for seed in ("a", "a", "b"))
    assert len(first) == len(other) == quick.CASES[module]["against_dense"]
    assert first == again and (first != other) == is_drawn


def test_the_seed_follows_the_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert quick.seed_of_commit(tmp_path) == "0"
    with mock.patch.object(subprocess, "check_output", return_value=b"0123456789abcdef\n"):
        assert quick.seed_of_commit(tmp_path) == "01234567"
    monkeypatch.setenv("PATH", str(tmp_path))  # no git
    assert quick.seed_of_commit(Path(__file__).parent) == "0"
