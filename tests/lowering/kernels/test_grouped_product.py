import pytest
import torch

from sparse_dispatch.lowering.kernels.select import on_cpu_use
from sparse_dispatch.lowering.primitives.grouped_product import OUTER, PRODUCT
from support import close, every_float, message_of

pytestmark = pytest.mark.filterwarnings("error:.*cannot build")

TYPES = 6


@pytest.fixture(autouse=True)
def few_programs(request, monkeypatch):
    if "interpreter" in request.node.name:
        pytest.importorskip("triton")
        monkeypatch.setattr("sparse_dispatch.lowering.kernels.triton.grouped_product._MOST_SHARES", 2)


def check(device, types, inner, columns, dtype=torch.float32):
    shapes = (len(types), inner), (len(types), columns), (TYPES, inner, columns)
    x, y, weights = (torch.randn(shape).to(device, dtype) for shape in shapes)
    axis = [types.to(device)], ["ids"], [TYPES], len(types)
    found = PRODUCT(x, *axis, weights), OUTER(x, *axis, y)
    x, y, weights = (t.cpu().double() for t in (x, y, weights))
    close(found[0], torch.einsum("ei,eio->eo", x, weights[types]), dtype)
    close(found[1], torch.zeros_like(weights).index_add(0, types, x[:, :, None] * y[:, None]), dtype)


def skewed(count):
    """Types 0 and 5 have no rows."""
    return (torch.rand(count) ** 4 * 4).long() + 1


@pytest.mark.parametrize("sides", [(16, 32), (3, 41), (37, 1), (130, 5)], ids=str)
def test_widths(target, sides):
    for types in (skewed(0), skewed(1), skewed(target.long_row), skewed(70).sort().values):
        check(target.device, types, *sides)


@every_float
def test_dtypes(target, dtype):
    check(target.device, skewed(50), 4, 4, dtype)


def test_the_reference():
    with on_cpu_use("reference"):
        check("cpu", skewed(50), 3, 4, torch.float64)


def test_bad_input():
    x, weights = torch.ones(2, 3), torch.ones(4, 3, 5)
    assert "out of" in message_of(IndexError, PRODUCT, x, [torch.tensor([0, 4])], ["ids"], [4], 2, weights)
    assert message_of(ValueError, PRODUCT, x, [torch.tensor([0, 1])], ["ids"], [4], 2, weights.mT) == (
        "grouped_product: (2, 3) in torch.float32 and (4, 5, 3) in torch.float32 do not fit 2 rows of 4 types"
    )
