"""Checks of a fitted model, and studies that need many fits."""

from uqflax.model.posterior_checks import ModelConvergence, ModelLoo
from uqflax.studies.compare import Compared, compare
from uqflax.studies.enough import Curve, enough
from uqflax.studies.infer import Inference, infer
from uqflax.studies.kfold import KFold, kfold
from uqflax.studies.posterior import convergence, loo, to_arviz
from uqflax.studies.sbc import Sbc, sbc, sbc_custom
from uqflax.studies.sensitivity import Sensitivity, sensitivity
from uqflax.studies.suggest import candidates_within, suggest
from uqflax.studies.sweep import Swept, sweep

__all__ = [
    "Compared",
    "Curve",
    "Inference",
    "KFold",
    "ModelConvergence",
    "ModelLoo",
    "Sbc",
    "Sensitivity",
    "Swept",
    "candidates_within",
    "compare",
    "convergence",
    "enough",
    "infer",
    "kfold",
    "loo",
    "sbc",
    "sbc_custom",
    "sensitivity",
    "suggest",
    "sweep",
    "to_arviz",
]
