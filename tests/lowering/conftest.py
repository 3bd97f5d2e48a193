import pytest


@pytest.fixture(autouse=True)
def specialised_at_once(monkeypatch):
    """Or the tests of a kernel would mostly see its general form."""
    monkeypatch.setattr("sparse_dispatch.lowering.kernels.cpu.hot.COLD_CALLS", 0)
