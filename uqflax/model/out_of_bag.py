"""What the members of a bootstrap say of the training rows that they never saw."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from uqflax.conformal.bands import Bounds
from uqflax.conformal.intervals import jackknife_plus_after_bootstrap
from uqflax.data.dataset import Dataset
from uqflax.errors import InputError, NotAssessableError
from uqflax.model.predictor import Predictor


class OutOfBag(NamedTuple):
    predictor: Predictor
    data: Dataset  # of the fit
    train: np.ndarray  # (training rows,) indices
    unseen: np.ndarray  # (draws, training rows)

    def predictive(self) -> tuple[np.ndarray, Any]:
        """See `Model.out_of_bag`."""
        order = np.argsort(self.train)
        order = order[self.unseen[:, order].sum(axis=0) >= 2]
        if not len(order):
            raise NotAssessableError("No row is out of bag for two members. Fit more members.")
        p = self.predictor.predict(self.data.x[self.train[order]])
        return self.train[order], dataclasses.replace(p, included=self.unseen[:, order])

    def interval(self, new: np.ndarray, coverage: float) -> Bounds:
        """See `Model.jackknife_interval`. `new` is as in `Dataset`."""
        if self.data.schema.classes:
            raise InputError("Classes have no intervals. Use prediction_set.")
        x, y = self.data.x[self.train], self.data.y[self.train]
        for_new, for_train = (self.predictor.predict(rows).draw_means for rows in (new, x))
        return jackknife_plus_after_bootstrap(for_new, for_train, y, self.unseen, coverage)
