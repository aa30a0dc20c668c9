import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real models and images; tests that need it are skipped without one."""
    if not os.environ.get("ONNXPRUNE_DATA"):
        pytest.skip("ONNXPRUNE_DATA is not set")
    return Path(os.environ["ONNXPRUNE_DATA"])


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker ends up running one alone."""
    items.sort(key=lambda item: item.path.name != "test_accuracy.py")
