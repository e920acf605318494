"""Did training and sampling work: loss curves, chains, leave-one-out and ranks of the truth."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from uqflax.data.axes import CHAINS, labelled
from uqflax.diagnostics.chains import ess_bulk
from uqflax.diagnostics.elpd import Elpd, Loo, require_same_points
from uqflax.diagnostics.ranks import RankCheck, rank_histogram
from uqflax.errors import InputError
from uqflax.plots import chance, style
from uqflax.plots.chance import MAX_DOTS, sample
from uqflax.tables.containers import as_array, as_pandas
from uqflax.tables.names import suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MEMBERS = 30
LOSSES = {"training_loss": "Training loss", "validation_nll": "Validation NLL"}  # in a history
MAX_CHAINS = 6
MIN_RANKED = 60
MAX_TRACE = 250
MARKERS = "os^vDP"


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
    for _, member in shown.groupby("member"):
        marker = "o" if len(member) == 1 else ""
        style.curve(ax, member["step"], member[column], lw=0.9, alpha=0.55, marker=marker)
    if "kept" in shown:
        kept = shown[shown["kept"].eq(True)]
        style.flags(ax, kept["step"], kept[column], "weights kept")
    style.whole_numbers(ax)
    style.finish(ax, "Step", f"{LOSSES[column]} (nats)" if column in LOSSES else column)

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


def trace(ax: Axes, draws: ArrayLike, name: str = "Value") -> str:
    """Each chain's path, from (chains, draws)."""
    chains = _as_chains(draws)
    shown, note = _shown_chains(chains)
    step = -(-chains.shape[1] // MAX_TRACE)
    numbers = np.arange(1, chains.shape[1] + 1)[::step]
    for chain, color in zip(shown, style.PALETTE, strict=False):
        is_stuck = (chains[chain] == chains[chain, 0]).all()  # The others would hide it.
        look = {"lw": 2.5, "zorder": 4} if is_stuck else {"lw": 0.7, "alpha": 0.8}
        style.curve(ax, numbers, chains[chain, ::step], color, **look)
        style.curve(ax, [], [], color, label=str(chain))
    style.whole_numbers(ax)
    style.finish(ax, "Draw", name)
    note += f" One draw in {step} is shown." if step > 1 else ""
    return f"The numbered chains should overlap, with no trend and no flat stretch.{note}"


def chain_ranks(ax: Axes, draws: ArrayLike) -> str:
    """Where each chain's draws rank among those of all chains, from (chains, draws)."""
    chains, rng = _as_chains(draws), np.random.default_rng(0)
    if not np.isfinite(chains).all():
        raise InputError("Draws that are not finite have no rank. Look at their trace instead.")
    shown, note = _shown_chains(chains)
    # Each chain's own ESS: the pooled one collapses when chains disagree, and would hide that.
    ess = ess_bulk(chains.T[None])
    step = int(np.ceil(chains.shape[1] / np.nanmedian(ess))) if np.isfinite(ess).any() else 1
    # Thinned to a handful of draws, even chains that lie far apart would stay within the band.
    most = max(chains.shape[1] // MIN_RANKED, 1)
    thinned = chains[:, :: min(step, most)]
    kept, bins = thinned.shape[1], int(np.clip(thinned.shape[1] // 15, 2, 12))
    ranks = np.lexsort((rng.random(thinned.size), thinned.ravel())).argsort().reshape(-1, kept)
    edges = np.linspace(0, 100, bins + 1)
    for chain, color, marker in zip(shown, style.PALETTE, MARKERS, strict=False):
        observed, expected = rank_histogram(ranks[chain], thinned.size - 1, bins)
        centres, label = (edges[:-1] + edges[1:]) / 2, str(chain)
        style.curve(ax, centres, observed / expected, color, marker=marker, lw=1.1, label=label)
    low, high = chance.share_band(kept, expected, bins * len(chains))
    style.boxes(ax, edges, low / expected, high / expected)
    style.guide(ax, 1)
    style.finish(ax, "Rank among all chains (percentile)", "Draws ÷ expected")
    kind = "nearly independent draws" if step <= most else "draws, which are still correlated"
    return (
        f"Chains that agree are flat at 1. Each is thinned to {kept:,} {kind}. "
        f"Grey: approximate simultaneous 95% band.{note}"
    )


def pareto_k(ax: Axes, loo: Loo, lines: ArrayLike | None = None) -> str:
    """Each row's k-hat. `lines` holds the rows' lines in the file."""
    x, label = _positions(len(loo.pareto_k), lines)
    k, is_high = loo.pareto_k, loo.pareto_k > loo.k_threshold
    top = 1.1 * k[np.isfinite(k)].max(initial=1)
    is_calm, flagged = ~is_high & np.isfinite(k), loo.influential
    style.dots(ax, x[is_calm], k[is_calm])
    worst = flagged[np.argsort(-k[flagged])[:MAX_DOTS]]
    style.flags(ax, x[worst], k[worst].clip(max=top), "unreliable")
    if (is_mended := is_high & loo.refitted).any():
        mended = x[is_mended], k[is_mended].clip(max=top)
        style.curve(ax, *mended, style.INK, ls="", marker="x", ms=4, label="refitted")
    ax.axhline(loo.k_threshold, color=style.INK, lw=0.8, ls="--")
    style.whole_numbers(ax)
    style.finish(ax, label, "Pareto k-hat")
    note = " Infinite values are drawn at the top." if np.isposinf(k).any() else ""
    if len(k) > MAX_DOTS:
        note += (
            f" Up to {MAX_DOTS:,} are drawn on each side: the worst above, a fixed sample below."
        )
    return (
        f"Above {loo.k_threshold:.2f}, a row sways the fit too much for its leave-one-out estimate "
        f"to be trusted. That leaves {len(flagged):,} of {len(k):,} rows in doubt.{note}"
    )


def elpd_difference(ax: Axes, model: Elpd, best: Elpd, lines: ArrayLike | None = None) -> str:
    """Each row's elpd under `model`, less that under `best`."""
    require_same_points({"model": model, "best": best})
    gap = Elpd(model.pointwise - best.pointwise)
    x, label = _positions(len(gap.pointwise), lines)
    style.guide(ax, 0)
    style.dots(ax, x, gap.pointwise)
    note = ""
    if len(x) > MAX_DOTS:  # A few rows can make the whole difference, and a sample would miss them.
        largest = np.argsort(-np.abs(gap.pointwise))[:20]
        style.flags(ax, x[largest], gap.pointwise[largest], "20 largest")
        note = f" The other dots are a fixed random sample of {MAX_DOTS:,} rows."
    style.whole_numbers(ax)
    style.finish(ax, label, "Difference in elpd (nats)")
    total = f"{style.format_number(gap.elpd)} ± {style.format_number(gap.se)}"
    return (
        f"Below 0, this model predicts the row worse. The sum is {total} nats (one standard "
        f"error); see whether a few rows make most of it.{note}"
    )


def sbc_histogram(ax: Axes, check: RankCheck, quantity: int | str = 0) -> str:
    """The ranks of the true values of one quantity among their posterior draws."""
    ranks = check.ranks[:, _index(check, quantity)]
    bins = min(int(np.clip(len(ranks) // 15, 4, 20)), check.draws + 1)
    observed, expected = rank_histogram(ranks, check.draws, bins)
    low, high = chance.share_band(len(ranks), expected, bins)
    edges = np.r_[0, expected.cumsum()] * (check.draws + 1) - 0.5
    style.guide(ax, 1)
    style.boxes(ax, edges, low / expected, high / expected)
    style.histogram(ax, edges, observed / expected)
    style.whole_numbers(ax)
    style.finish(ax, f"Rank of the truth among {check.draws:,} draws", "Replicates ÷ expected")
    return (
        "A right posterior gives a flat histogram. A U means too narrow, a hump too wide, and a "
        "slope biased. Grey: 95% band, simultaneous over the bins."
    )


def sbc_ecdf(ax: Axes, check: RankCheck, quantity: int | str = 0) -> str:
    """The ECDF of one quantity's ranks, less that of uniform ranks."""
    style.shade(ax, check.positions, 100 * check.lower, 100 * check.upper)
    style.guide(ax, 0)
    difference = 100 * check.ecdf_difference[:, _index(check, quantity)]
    style.curve(ax, check.positions, difference, marker="o" if len(difference) < 10 else "")
    style.finish(ax, "Rank of the truth (share of draws)", "ECDF − uniform (% of replicates)")
    return (
        "A quantity fails if its curve leaves the band. A hump and then a dip means too narrow. "
        f"Grey: {100 * (1 - check.alpha):g}% band, simultaneous over all ranks and quantities."
    )


def _as_chains(draws: ArrayLike) -> np.ndarray:
    chains = labelled(draws, "draws", CHAINS).values.astype(float)
    if chains.ndim != 2 or chains.shape[1] < 2 or not len(chains):
        raise InputError(f"Expected (chains, draws) with 2 or more draws, got {chains.shape}.")
    return chains


def _shown_chains(chains: np.ndarray) -> tuple[np.ndarray, str]:
    """All chains if they are few. Otherwise the extremes, where a fault would show."""
    if len(chains) <= MAX_CHAINS:
        return np.arange(len(chains)), ""
    with np.errstate(invalid="ignore"):
        by_mean, by_spread = np.argsort(chains.mean(axis=1)), np.argsort(chains.std(axis=1))
    wanted = [*by_mean[[0, -1]], *by_spread[[0, -1]], *sample(len(chains), MAX_CHAINS)]
    note = f" Of {len(chains):,} chains, {MAX_CHAINS} are drawn, with the extremes in mean and sd."
    return np.sort(list(dict.fromkeys(wanted))[:MAX_CHAINS]), note


def _positions(rows: int, lines: ArrayLike | None) -> tuple[np.ndarray, str]:
    if lines is None:
        return np.arange(1, rows + 1), "Row"
    if np.shape(lines) != (rows,):
        raise InputError(f"lines has shape {np.shape(lines)}. Make it ({rows},), one for each row.")
    return as_array(lines, "lines"), "Line in the file"


def _index(check: RankCheck, quantity: int | str) -> int:
    if isinstance(quantity, str) and quantity not in check.shapes:
        raise InputError(f"There is no quantity {quantity!r}. {suggest(quantity, check.shapes)}")
    return list(check.shapes).index(quantity) if isinstance(quantity, str) else quantity
