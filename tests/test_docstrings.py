"""The examples in the public docstrings."""

import doctest

import pytest

import pyro_pac2m

EXAMPLES = [
    example
    for name in pyro_pac2m.__all__
    for example in doctest.DocTestFinder().find(getattr(pyro_pac2m, name), name)
    if example.examples
]


def test_every_public_name_has_an_example():
    results = {"Fit", "Evaluation", "Comparison", "Diagnosis", "Explanation", "Terms"}
    assert {example.name for example in EXAMPLES} >= set(pyro_pac2m.__all__) - results


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_gives_what_it_shows(example, float32):
    assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
