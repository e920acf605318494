"""A comparison with no fits behind it."""

import numpy as np
import pandas as pd

from uqflax.diagnostics import Elpd
from uqflax.diagnostics.verdict import Verdict
from uqflax.report import ComparisonReport
from uqflax.report.comparison import BEST, TIED, WORSE

CLASSES = {"nll": 0.25, "accuracy": 0.92, "brier": 0.12, "ece": 0.01, "size": 1.1, "aurc": 0.02}
NUMBERS = {"nll": -1.2, "rmse": 310.0, "crps": 150.0, "calibration_error": 0.02, "width": 900.0}
SHARED = {"coverage": 0.9, "flagged": 0.01, "raw_nll": 0.3, "raw_ece": 0.03, "member_nll": 0.31}
OOD = {"auroc": 0.95, "aupr": 0.9, "fpr95": 0.2, "flagged": 0.8}


def comparison(methods=("a", "b"), shifts=(), ood=(), targets=("y",), scores=CLASSES, failed=()):
    rng, rows = np.random.default_rng(0), []
    sets = [("test", "test", None, np.nan)]
    sets += [(f"{s}_{level}", "shifted", s, level) for s in shifts for level in range(1, 6)]
    sets += [(name, "ood", None, np.nan) for name in ood]
    for i, method in enumerate(methods):
        for name, kind, shift, severity in sets:
            row = {"method": method, "set": name, "kind": kind, "shift": shift}
            row["severity"] = severity
            for key, base in (OOD if kind == "ood" else scores | SHARED).items():
                harm = (0.02 * i + 0.3 * np.nan_to_num(severity)) * (1 + 0.1 * rng.normal())
                is_share = base > 0.5 and base < 1
                row[key] = base - 0.2 * harm if is_share else base + abs(base) * harm
                row[f"{key}_se"] = (0.004 if is_share else 0.03 * abs(base)) * rng.uniform(0.8, 1.2)
                row[f"{key}_difference_margin"] = row[f"{key}_se"] * (i > 0)
            if kind == "test":
                row |= {"gap": 0.005 * i, "gap_se": 0.003 * (i > 0), "verdict": "pass"}
                row["standing"] = [BEST, TIED, WORSE][min(i, 2)]
                row |= {"train_seconds": 70.0 * (i + 1), "predict_seconds": 0.1}
            rows += [row | {"target": target} for target in targets]
    rows += [{"method": name, "failure": f"{name} diverged."} for name in failed]
    kept = np.linspace(0.01, 1, 100)
    return ComparisonReport(
        table=pd.DataFrame(rows),
        rows=200,
        splits=1,
        seeds=3,
        elpds={name: Elpd(rng.normal(-0.1 * i, size=200)) for i, name in enumerate(methods)},
        verdicts={name: Verdict("pass", "It is calibrated.", 200, (), ()) for name in methods},
        descriptions={name: f"{name}, fitted" for name in methods},
        risk_curves={n: (kept, (0.08 + 0.004 * i) * kept**4) for i, n in enumerate(methods)},
    )
