import pytest
import torch

from lowered import listing, without_inductor
from sparse_dispatch.lowering import passes


@pytest.fixture
def record_pass(monkeypatch, fresh_compiler):
    """Runs only the pass given. Collects each graph before and after it: forward, then backward."""

    def start(rewrite):
        seen = []

        def recording(graph):
            before = listing(graph)
            rewrite(graph)
            seen.append((before, listing(graph)))

        monkeypatch.setattr(passes, "POST_GRAD_PASSES", (recording,))
        return seen

    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield start


@pytest.fixture
def lowered(fresh_compiler):
    with without_inductor() as found:
        yield found
