"""PAC-Bayes losses for Pyro, for better predictions from misspecified models."""

from pyro_pac2m._internals.stored import _blank, register_old_modules  # noqa: F401
from pyro_pac2m.comparison.compare import compare
from pyro_pac2m.comparison.tune import tune
from pyro_pac2m.diagnosis.diagnose import diagnose
from pyro_pac2m.ensemble import AutoEnsemble
from pyro_pac2m.losses import PAC2Bayes, PACmBayes, PointwiseLoss
from pyro_pac2m.messages import PAC2Warning
from pyro_pac2m.mixture import AutoMixture
from pyro_pac2m.networks import to_bayesian
from pyro_pac2m.reports.rows import predict_rows
from pyro_pac2m.reports.summary import summary
from pyro_pac2m.reports.totals import predict_totals
from pyro_pac2m.scoring.evaluate import evaluate, log_likelihood
from pyro_pac2m.scoring.predict import predict
from pyro_pac2m.scoring.to_arviz import to_arviz
from pyro_pac2m.training.fit import fit

register_old_modules()

__version__ = "0.2.0"

__all__ = [
    "AutoEnsemble",
    "AutoMixture",
    "PAC2Bayes",
    "PAC2Warning",
    "PACmBayes",
    "PointwiseLoss",
    "compare",
    "diagnose",
    "evaluate",
    "fit",
    "log_likelihood",
    "predict",
    "predict_rows",
    "predict_totals",
    "summary",
    "to_arviz",
    "to_bayesian",
    "tune",
]
