"""The candidates that a stack tries at each effort."""

from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset

FOLDS = {"quick": 3, "standard": 5, "best": 5}  # by effort, where the rows are cross-fitted


def candidates_for(effort: str, data: Dataset, rows: np.ndarray) -> dict[str, dict[str, Any]]:
    """By name, each one's options, as for `Stack`. `rows` are those that the fit may know."""
    method = f"ensemble(members={2 if effort == 'quick' else 4})"
    return {
        "plain": {"method": method},
        "shallow": {"method": method, "network": "mlp(depth=1)"},
    }
