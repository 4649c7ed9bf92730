"""PAC-Bayes losses for Pyro, for better predictions from misspecified models."""

from pyro_pac2m.diagnostics import PAC2Warning
from pyro_pac2m.ensemble import AutoEnsemble
from pyro_pac2m.evaluation.comparison import compare
from pyro_pac2m.evaluation.fitting import fit
from pyro_pac2m.evaluation.scoring import evaluate, log_likelihood
from pyro_pac2m.losses import PAC2Bayes, PACmBayes

__version__ = "0.1.0"

__all__ = [
    "AutoEnsemble",
    "PAC2Bayes",
    "PAC2Warning",
    "PACmBayes",
    "compare",
    "evaluate",
    "fit",
    "log_likelihood",
]
