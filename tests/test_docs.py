"""The code of the manual runs, and what the manual names exists."""

import contextlib
import importlib.util
import io
import linecache
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import ranks
import sparse_dispatch as sd
from lowered import without_inductor

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def run_blocks(codes, names=None):
    """Returns what they print."""
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "sd": sd} if names is None else names
    with contextlib.redirect_stdout(io.StringIO()) as printed, sd.strict():
        for code in codes:
            linecache.cache["example.py"] = len(code), None, code.splitlines(True), "example.py"
            exec(compile(code, "example.py", "exec"), names)
    return printed.getvalue()


def test_the_readme(fresh_compiler):
    pytest.importorskip("torch_geometric")
    run_blocks(blocks("README", "python"), names := {})
    assert names["a"].grad.layout == torch.sparse_csr and names["network"][0].weight.grad.count_nonzero() > 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in ("README", "distributed") and blocks(page, "python")]
)
def test_a_page_prints_what_it_shows(page, fresh_compiler):
    with without_inductor():
        assert run_blocks(blocks(page, "python")) == "".join(blocks(page, "text"))


def _distributed_page(rank, size, folder, with_deepspeed):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), DS_ACCELERATOR="cpu")
    codes = [code for code in blocks("distributed", "python") if ("deepspeed" in code) == with_deepspeed]
    if with_deepspeed:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would take a minute to build
    with mock.patch("torch.distributed.init_process_group"):  # the group is there already
        run_blocks(codes)
    return len(codes)


@pytest.mark.parametrize("with_deepspeed", [False, True])
def test_the_distributed_page(tmp_path, with_deepspeed):
    if with_deepspeed and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    assert all(ranks.run(_distributed_page, 2, folder=tmp_path, with_deepspeed=with_deepspeed))


@pytest.mark.parametrize("page", PAGES)
def test_links_files_and_targets_exist(page):
    text, makefile = PAGES[page].read_text(), (ROOT / "Makefile").read_text()
    links = [PAGES[page].parent / link for link in re.findall(r"\]\(([\w./]+)[#)]", text)]
    files = [
        ROOT / path for path in re.findall(r"\b(?:benchmarks|examples|tests|csrc|lowering)/[\w/]+\.\w+", text)
    ]
    assert [path for path in (*links, *files) if not path.exists()] == []
    assert [x for x in re.findall(r"(?m)(?:^|`)make ([\w-]+)", text) if f"\n{x}:" not in makefile] == []
