import re

import pytest
import torch

from sparse_dispatch.lowering import passes


def listing(graph):
    lines = [
        re.sub(r";  .*|torch\.(ops\.)?|\.default", "", line.strip())
        for line in graph.python_code("self").src.splitlines()
    ]
    return "\n".join(line for line in lines if line and not line.startswith("def "))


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
