"""Where does the uncertainty come from, and how did the members train?"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from uqflax.data.arrays import as_pandas
from uqflax.diagnostics.evidence import RegressionEvidence
from uqflax.errors import InputError, NotAssessableError
from uqflax.plots import style
from uqflax.plots.rows import Bins, Target, column_of, known_values, sample, sample_note

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MEMBERS = 30
CURVES = {"training_loss": "Training loss (nats)", "validation_nll": "Validation NLL (nats)"}


def uncertainty_vs_input(
    ax: Axes, evidence: RegressionEvidence, name: str, target: Target = 0
) -> str:
    """The epistemic and aleatoric sd along one numeric input."""
    x, is_known, label = known_values(evidence, name)
    _parts(ax, evidence, target, x, is_known, label)
    return (
        "Epistemic σ is the model's own doubt, which more rows would shrink; aleatoric σ is the "
        f"noise it sees in the data. Lines are the rms in bins.{sample_note(len(x))}"
    )


def uncertainty_vs_distance(ax: Axes, evidence: RegressionEvidence, target: Target = 0) -> str:
    """The epistemic and aleatoric sd against the distance from the training rows."""
    if evidence.distance is None:
        raise NotAssessableError("This evidence holds no distances from the training rows.")
    ax.axvline(1, color=style.GREY, lw=0.7, zorder=1)
    is_known = np.isfinite(evidence.distance)
    label = "Distance (1 = extrapolating)"
    _parts(ax, evidence, target, evidence.distance[is_known], is_known, label)
    return (
        "Epistemic σ should rise with the distance from the training rows. Rows beyond the line "
        f"are flagged as extrapolating.{sample_note(len(evidence))}"
    )


def training_curves(ax: Axes, history: pd.DataFrame, column: str = "training_loss") -> str:
    """One line for each member, from a frame with `member`, `step`, `column` and maybe `kept`."""
    history = pd.DataFrame(as_pandas(history, "history"))
    if absent := [name for name in ("member", "step", column) if name not in history]:
        raise InputError(f"The history has no column {absent[0]!r}.")
    history = history.sort_values("step", kind="stable")
    last = history.drop_duplicates("member", keep="last").sort_values("member")
    members, final = last["member"].to_numpy(), last[column].to_numpy(float)
    worst = members[np.argmax(final)]  # NaN counts as the greatest.
    shown = history[history["member"].isin([worst, *members[sample(len(members), MAX_MEMBERS)]])]
    for _, own in shown.groupby("member"):
        marker = "o" if len(own) == 1 else ""
        style.curve(ax, own["step"], own[column], lw=0.9, alpha=0.55, marker=marker)
    if "kept" in shown:
        kept = shown[shown["kept"].eq(True)]
        style.flags(ax, kept["step"], kept[column], "weights kept")
    style.whole_numbers(ax)
    style.finish(ax, "Step", CURVES.get(column, column))

    caption = "Members should fall and level off together; one that stays apart trained badly."
    if column == "validation_nll":
        caption = "Each member's score on rows it did not train on. A rise means overfitting."
    if len(members) > MAX_MEMBERS:
        caption += f" Of {len(members):,}, a fixed random {MAX_MEMBERS} and the worst are drawn."
    if broken := np.count_nonzero(~np.isfinite(final)):
        caption += f" {broken:,} ended on a value that is not finite."
    values = shown[column].to_numpy(float)
    if len(values := values[np.isfinite(values)]):
        low, most = values.min(), np.quantile(values, 0.9)
        if low < most < values.max() - 4 * (most - low):  # A spike would flatten all the rest.
            ax.set_ylim(low - (most - low) / 10, most + 2 * (most - low))
            caption += f" Values off the top reach {values.max():.3g}."
    return caption


def _parts(
    ax: Axes,
    evidence: RegressionEvidence,
    target: Target,
    x: np.ndarray,
    is_known: np.ndarray,
    label: str,
) -> None:
    if evidence.epistemic_std is None or evidence.aleatoric_std is None:
        raise NotAssessableError("This evidence does not split σ into epistemic and aleatoric.")
    t, bins = column_of(evidence, target), Bins(x)
    for part, sigma, color, marker, line in [
        ("epistemic", evidence.epistemic_std[is_known, t], style.BLUE, "o", "-"),
        ("aleatoric", evidence.aleatoric_std[is_known, t], style.ORANGE, "s", "--"),
    ]:
        style.dots(ax, x, sigma, color, faint=True)
        style.curve(ax, bins.centres, bins.rms(sigma), color, marker=marker, ls=line, label=part)
    style.log_if_skewed(ax, "x", x)
    both = np.r_[evidence.epistemic_std[is_known, t], evidence.aleatoric_std[is_known, t]]
    if not style.log_if_skewed(ax, "y", both):
        ax.set_ylim(bottom=0)
    style.finish(ax, label, f"σ of {evidence.names[t]}")
