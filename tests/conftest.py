import gc
import zlib
from collections import defaultdict

import pyro
import pytest
import torch

import zoo
from pyro_pac2m.data.origin import remember

torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Of a cross product, the quick suite runs a diagonal, and each test has its own.

    So every value of each parameter is run, and tests that share a list see different pairs.
    """
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    for function, own in cases.items():
        names = list(own[0].callspec.params)
        values = {n: list(dict.fromkeys(id(i.callspec.params[n]) for i in own)) for n in names}
        lengths = sorted(map(len, values.values()))
        assert len(own) > lengths[-1], f"{function.__name__} is a list, and no cross product"
        offset, step = zlib.crc32(function.__name__.encode()), min(3, lengths[-2])
        for item in own:
            places = (values[name].index(id(item.callspec.params[name])) for name in names)
            if (sum(places) + offset) % step:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all of torch again


@pytest.fixture(autouse=True)
def fresh_start():
    """Most tests compare to eight digits, so float64 is the default."""
    torch.set_default_dtype(torch.float64)
    pyro.clear_param_store()
    remember(zoo.location_guide, {})  # many tests fit this one function
    pyro.enable_validation(True)
    pyro.set_rng_seed(0)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def float32():
    torch.set_default_dtype(torch.float32)
