import pytest
import torch

from lowered import without_inductor
from support import agree_compiled, close, compiled, dense64, sparse


def operators_in(lowered):
    return {str(node.target).split(".")[1] for node in lowered.nodes if "sparse_dispatch" in str(node.target)}


@pytest.mark.parametrize("options", [{}, {"dim": 0, "largest": False}], ids=str)
@pytest.mark.parametrize("kind", ["csr", "messy_coo"])
def test_the_product_is_never_stored(fresh_compiler, options, kind):
    a, b = sparse(7, 9, kind=kind, density=0.7), sparse(9, 12, kind="csc", density=0.7)
    with without_inductor() as lowered:
        agree_compiled(lambda a, b: (a @ b).topk(3, **options).values, a, b)
    assert "product_topk" in operators_in(lowered) and "sparse_product" not in operators_in(lowered)


def test_a_product_that_is_needed_anyway_stays(fresh_compiler):
    with without_inductor() as lowered:
        agree_compiled(
            lambda a, b: (p := a @ b).topk(2).values * p.sum(), sparse(7, 9, density=0.8), sparse(9, 12)
        )
    assert "sparse_product" in operators_in(lowered)


def test_through_inductor_on_other_sizes(fresh_compiler):
    function, b = compiled(lambda a, b: torch.topk(torch.sparse.mm(a, b), 4, 1)), sparse(9, 12, kind="csr")
    for rows in (5, 8, 20):
        values, indices = function(a := sparse(rows, 9, kind="csr"), b)
        product = dense64(a) @ dense64(b)
        close(values, product.topk(4).values)
        close(values, product.gather(1, indices))
