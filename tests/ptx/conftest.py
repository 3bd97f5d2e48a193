def pytest_ignore_collect(collection_path, config):
    """The emulator's own tests need compiled kernels."""
    if not config.getoption("--ptx") and collection_path.name != "test_sample.py":
        return True
    return None
