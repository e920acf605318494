# SHIM FILE
# ruff: noqa
# mypy: ignore-errors
"""Keeps the old model/ and studies/ running. Delete with them."""
from uqflax.predictive.classification import ClassMixture, ClassSummary
from uqflax.predictive import ClassPredictive, RegressionPredictive, Predictive, Outputs, Part, distribution
from uqflax.predictive.mixture import Mixture, WeightedParts
import functools, jax, numpy as np

Outputs.of = Outputs.held
def _patch(cls):
    new = cls.__init__
    def init(self, outputs=None, likelihood=None, units=None, included=None, **rest):
        if "parts" not in rest:
            rest["parts"] = (Part.from_logits(outputs) if likelihood is None else Part(likelihood, outputs, units),)
        else:
            changes = {k: v for k, v in dict(outputs=outputs, included=included).items() if v is not None}
            rest["parts"] = tuple(p._replace(**changes) for p in rest["parts"])
        new(self, **rest)
    cls.__init__ = init
_patch(ClassPredictive); _patch(RegressionPredictive)
RegressionPredictive.units = property(lambda p: p.parts[0].y_scaler)
_evaluate = Predictive.evaluate
def evaluate(self, method, *by_row, **more):
    if callable(method):
        name = method.__name__
        if name == "_cdf": return _evaluate(self, "draw_pits", by_row[0], by_row[0] * 0)
        if name == "_predictions": return _evaluate(self, "draw_summaries")
        method = {"_log_lik": "draw_log_probs", "_variance": "epistemic_variance", "_deviations": "deviations"}[name]
    return _evaluate(self, method, *by_row, **more)
Predictive.evaluate = evaluate
_init = WeightedParts.__init__
def _old(self, *a):
    if len(a) == 4: a = Mixture.tempered([Part(*a[:3])], np.ones(1), a[3]); a = a.parts, a.weights
    elif not isinstance(a[0], list): a = [Part.from_logits(a[0])._replace(temperature=a[1])], np.ones(1)
    _init(self, *a)
WeightedParts.__init__ = _old
