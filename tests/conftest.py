import os

import pytest
import torch

import autolayout
from autolayout.implementations import registry

pytest.register_assert_rewrite("tests.support")
os.environ["AUTOLAYOUT_STRICT"] = "1"  # a bug of ours raises, in child processes too
os.environ["AUTOLAYOUT_CACHE"] = "0"  # no test or child process touches the user's cache, or depends on another test


def pytest_itemcollected(item):
    """Mark each case that is given the device "cuda", so that the GPU check selects it."""
    if hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda":
        item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available() and not os.environ.get("AUTOLAYOUT_DEVICE"):
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def register(monkeypatch):
    """autolayout.register, undone after the test."""
    monkeypatch.setattr(registry, "_entries", list(autolayout.registered()))
    return autolayout.register


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Turn the cache on disk on, and return its folder, which does not exist yet."""
    monkeypatch.setenv("AUTOLAYOUT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
