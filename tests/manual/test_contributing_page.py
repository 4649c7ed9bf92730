"""The contributor's glossary and walks name what the code has, in the order in which it runs."""

import ast
import re
import sys
from functools import cache
from pathlib import Path

import pytest
from pyro.infer.autoguide import AutoNormal

import pyro_pac2m
from pyro_pac2m import PAC2Bayes, predict, summary
from zoo import data, location

ROOT, PACKAGE = Path(__file__).parents[2], Path(pyro_pac2m.__file__).parent
PAGE = (ROOT / "docs/contributing.md").read_text("utf-8")
STEP, PREDICTION = "The way through one step", "The way through one prediction"
SUMMARY = "The way through one summary"


def section(title):
    return PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]


@cache
def definitions():
    """By file and first line, the name of each of the package's classes, functions and methods."""
    found = {}

    def add(path, body, prefix):
        for node in body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                first_line = min(part.lineno for part in [node, *node.decorator_list])
                found[str(path), first_line] = prefix + node.name
            if isinstance(node, ast.ClassDef):
                add(path, node.body, f"{node.name}.")

    for path in PACKAGE.rglob("*.py"):
        add(path, ast.parse(path.read_text("utf-8")).body, "")
    return found


@pytest.mark.parametrize("title", ["Glossary", STEP, PREDICTION, SUMMARY])
def test_each_name_exists(title):
    names = set(re.findall(r"`([\w.]+)`", section(title))) - {"pyro.sample"}
    assert len(names) > 5 and names - set(definitions().values()) == set()


def test_each_file_exists():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", PAGE)
    missing = [path for path in paths if not ((PACKAGE / path).exists() or (ROOT / path).exists())]
    assert paths and not missing


@pytest.mark.parametrize("title", [STEP, PREDICTION, SUMMARY])
def test_the_stages_of_a_walk_are_called_in_their_order(title):
    loss, guide, y, called = PAC2Bayes(), AutoNormal(location), data(), []
    loss.loss(location, guide, y)
    names = definitions()

    def note(frame, event, argument):
        if event == "call":
            called.append(names.get((frame.f_code.co_filename, frame.f_code.co_firstlineno)))

    sys.setprofile(note)
    try:
        if title == STEP:
            loss.loss_and_grads(location, guide, y)
        elif title == PREDICTION:
            predict(location, guide, (y,), num_samples=4)
        else:
            summary(location, guide, (y,))
    finally:
        sys.setprofile(None)
    stages, later = re.findall(r"^\d+\. `([\w.]+)`", section(title), re.MULTILINE), iter(called)
    assert stages and [stage for stage in stages if stage not in later] == []
