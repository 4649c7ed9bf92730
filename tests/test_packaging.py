import shutil
import subprocess
import sys
from pathlib import Path

import pyro_pac2m

ROOT = Path(__file__).parents[1]


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "pyro_pac2m", source / "pyro_pac2m")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", target, source], check=True)
    program = (
        "import sys, pyro_pac2m; lazy = {'matplotlib', 'pyro_pac2m.engines.compiling.compiler'}\n"
        "print(pyro_pac2m.__file__, bool(lazy & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=target, text=True)
    assert output.split() == [str(target / "pyro_pac2m" / "__init__.py"), "False"]
    assert (target / "pyro_pac2m" / "py.typed").exists()


def test_the_public_names():
    """A name that has been released stays."""
    losses = {"PAC2Bayes", "PACmBayes", "PointwiseLoss", "PAC2Warning", "AutoEnsemble"}
    functions = {"fit", "keep_means", "log_likelihood", "evaluate", "compare"}
    functions |= {"predict", "to_arviz", "tune", "diagnose", "to_torch"}
    functions |= {"summary", "predict_rows", "predict_totals", "to_bayesian", "AutoMixture"}
    results = {"Fit", "Evaluation", "Comparison", "Diagnosis", "Explanation", "Terms"}
    assert set(pyro_pac2m.__all__) == losses | functions | results
