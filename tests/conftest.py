import gc
from collections import Counter

import pyro
import pytest
import torch

torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("slow"):
            triple, place = divmod(seen[item.function], 3)
            if place != triple % 3:  # a fixed place would miss two values of a parameter with three
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all of torch again


@pytest.fixture(autouse=True)
def fresh_start():
    """Most tests compare to eight digits, so float64 is the default."""
    torch.set_default_dtype(torch.float64)
    pyro.clear_param_store()
    pyro.enable_validation(True)
    pyro.set_rng_seed(0)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def float32():
    torch.set_default_dtype(torch.float32)
