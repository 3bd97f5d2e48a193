"""Fixed seeds of `make fuzz`, of which `--quick` runs about a minute."""

import pytest
import torch

import sparse_dispatch as sd
from fuzz import programs
from fuzz.programs import check
from fuzz.writes import check_writes


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_eager(first, device):
    for seed in range(first, first + 100):
        check("eager", seed, device)


@pytest.mark.parametrize("seed", range(8))
def test_lowered(seed):
    check("lowered", seed)


@pytest.mark.parametrize("seed", range(8, 12))
def test_compiled(seed, device):
    check("compiled", seed, device)


@pytest.mark.parametrize("first", range(0, 200, 40))
def test_eager_writes(first, device):
    for seed in range(first, first + 40):
        check_writes("eager", seed, device)


@pytest.mark.parametrize("seed", range(6))
def test_lowered_writes(seed):
    check_writes("lowered", seed)


def test_a_constant_whose_size_depends_on_the_data(monkeypatch):
    later = ("gather", "pad", "scan", "order")  # with these steps, the seed would draw another program
    monkeypatch.setattr(programs, "NAMES", [name for name in programs.NAMES if name not in later])
    check("compiled", 30049)  # a block_diag of blocks, in which Inductor must not fold it
    assert torch._inductor.config.joint_graph_constant_folding


def test_a_vector_and_a_diagonal_with_equal_indices():
    vector, diagonal = (sd.wrap(x.to_sparse()) * 2 for x in (torch.ones(3), torch.eye(3)))
    assert torch.equal(vector.to_dense().diag(), diagonal.to_dense())
