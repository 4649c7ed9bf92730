"""PAC-Bayes losses for Pyro, for better predictions from misspecified models."""

from pyro_pac2m._runtime.messages import PAC2Warning
from pyro_pac2m._runtime.migrations import register_old_modules
from pyro_pac2m._runtime.stored import _blank, class_named  # noqa: F401
from pyro_pac2m.guides.ensemble import AutoEnsemble
from pyro_pac2m.guides.mixture import AutoMixture
from pyro_pac2m.guides.networks import to_bayesian
from pyro_pac2m.guides.serving import to_torch
from pyro_pac2m.losses import PAC2Bayes, PACmBayes, PointwiseLoss
from pyro_pac2m.objective.terms import Terms
from pyro_pac2m.points.explanation import Explanation
from pyro_pac2m.scoring.evaluate import Evaluation, evaluate, log_likelihood
from pyro_pac2m.scoring.predict import predict
from pyro_pac2m.scoring.predict_rows import predict_rows
from pyro_pac2m.scoring.to_arviz import to_arviz
from pyro_pac2m.tools.comparison.compare import compare
from pyro_pac2m.tools.comparison.result import Comparison
from pyro_pac2m.tools.comparison.tune import tune
from pyro_pac2m.tools.diagnosis.diagnose import diagnose
from pyro_pac2m.tools.diagnosis.result import Diagnosis
from pyro_pac2m.tools.fit import fit
from pyro_pac2m.tools.fitted import Fit
from pyro_pac2m.tools.keep_means import keep_means
from pyro_pac2m.tools.reports.summary import summary
from pyro_pac2m.tools.reports.totals import predict_totals

register_old_modules(class_named)

__version__ = "0.3.0"

__all__ = [
    "AutoEnsemble",
    "AutoMixture",
    "Comparison",
    "Diagnosis",
    "Evaluation",
    "Explanation",
    "Fit",
    "PAC2Bayes",
    "PAC2Warning",
    "PACmBayes",
    "PointwiseLoss",
    "Terms",
    "compare",
    "diagnose",
    "evaluate",
    "fit",
    "keep_means",
    "log_likelihood",
    "predict",
    "predict_rows",
    "predict_totals",
    "summary",
    "to_arviz",
    "to_bayesian",
    "to_torch",
    "tune",
]
