"""The look that all pictures share. It is set on the axes, never in matplotlib's rcParams."""

from __future__ import annotations

import functools
import math
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from uqflax.plots.chance import sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#f0e442")
BLUE, ORANGE = PALETTE[:2]
INK, GREY = "#2b3138", "#8a939d"
CHANCE, CHANCE_OF_MEAN = "#e4e8ec", "#cdd3da"  # With few rows, a mean's band overlaps a spread's.
FONT = "DejaVu Sans"  # comes with matplotlib
SMALL, MEDIUM = 8.0, 8.5
LABEL_WIDTH, TICK_WIDTH, LEGEND_WIDTH = 36, 26, 52  # in characters


def finish(ax: Axes, xlabel: str, ylabel: str, names: Sequence[str] = ()) -> None:
    """Label and style the axes, with a legend above them if anything drawn has a label.

    `names` are users' labels for the lines, in the order of drawing.
    """
    labels, font = _literal([xlabel, ylabel], LABEL_WIDTH)
    ax.set_xlabel(labels[0], color=INK, fontsize=MEDIUM, **font)
    ax.set_ylabel(labels[1], color=INK, fontsize=MEDIUM, **font)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(color=GREY, labelcolor=INK, labelsize=SMALL, length=2.5, pad=2)
    intervals = 6 if ax.bbox.width > 2.5 * ax.figure.dpi else 5
    for name, axis in [("x", ax.xaxis), ("y", ax.yaxis)]:
        axis.get_offset_text().set_fontsize(SMALL)
        if axis.get_scale() == "linear" and axis.isDefault_majloc:
            ax.ticklabel_format(axis=name, scilimits=(-3, 5))  # type: ignore[arg-type]
            ax.locator_params(name, nbins=intervals, steps=[1, 2, 5, 10])  # type: ignore[arg-type]
    for line in ax.lines[: len(names)]:
        line.set_label("named below")  # As a label, a name could be hidden or typeset.
    if ax.get_legend_handles_labels()[0]:
        spacing: dict[str, Any] = {"borderaxespad": 0, "columnspacing": 1, "handletextpad": 0.4}
        legend = ax.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=math.ceil(len(names) / legend_rows(names)) if names else 8,
            labelspacing=0.3,
            frameon=False,
            fontsize=SMALL,
            labelcolor=INK,
            handlelength=1.4,
            **spacing,
        )
        texts, font = _literal(names, TICK_WIDTH)
        for drawn, text in zip(legend.get_texts(), texts, strict=False):
            drawn.set(text=text, **font)


def legend_rows(names: Sequence[str]) -> int:
    """How many lines a legend of these names takes, above a third of the page."""
    longest = min(max(map(len, names), default=0), TICK_WIDTH)
    return math.ceil(len(names) / (LEGEND_WIDTH // (longest + 5)))


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Put names down the vertical axis, the first at the top."""
    texts, font = _literal(names, TICK_WIDTH)
    ax.set_yticks(range(len(names)), texts, **font)
    ax.set_ylim(len(names) - 0.5, -0.5)


def name_columns(ax: Axes, names: Sequence[str]) -> None:
    """Put names along the horizontal axis, as short as their number demands."""
    texts, font = _literal(names, max(LABEL_WIDTH // len(names), 4))
    ax.set_xticks(range(len(names)), texts, **font)
    ax.set_xlim(-0.5, len(names) - 0.5)


def whole_numbers(ax: Axes) -> None:
    """Keep the horizontal ticks on whole numbers."""
    ax.locator_params("x", integer=True, min_n_ticks=1)


def log_if_skewed(ax: Axes, axes: str, values: np.ndarray) -> bool:
    """Make the "x" or "y" or "xy" axes logarithmic if most values would crowd into one corner."""
    least, middle, most = np.quantile(values[sample(len(values))], [0, 0.5, 1])
    if not (least > 0 and most > 100 * least and most > 10 * middle):
        return False
    for name in axes:
        ax.set(**{f"{name}scale": "log"})
        getattr(ax, f"{name}axis").set_major_formatter("{x:.4g}")  # Typeset powers are slow.
        ax.locator_params(name, numticks=6)  # type: ignore[arg-type]
    ax.minorticks_off()
    return True


def dots(ax: Axes, x: np.ndarray, y: np.ndarray, color: str = BLUE, faint: bool = False) -> None:
    """One dot for each of a sample of rows: the more there are, the lighter."""
    shown = sample(len(x))
    size = np.interp(len(shown), [30, 300, 1500], [4, 2.8, 2])
    alpha = np.interp(len(shown), [30, 300], [0.5, 0.3] if faint else [0.8, 0.55])
    ax.plot(x[shown], y[shown], "o", color=color, ms=size, mew=0, alpha=alpha, zorder=2)


def flags(ax: Axes, x: ArrayLike, y: ArrayLike, label: str | None = None) -> None:
    """Points that need a look, which differ from the rest in shape as well as colour."""
    if np.size(x):
        ax.plot(x, y, "D", color=ORANGE, ms=3.6, mew=0, label=label, zorder=4)


def curve(ax: Axes, x: ArrayLike, y: ArrayLike, color: str = BLUE, **more: Any) -> None:
    ax.plot(x, y, **{"color": color, "lw": 1.5, "ms": 3, "zorder": 3, **more})


def guide(ax: Axes, y: float) -> None:
    ax.axhline(y, color=GREY, lw=0.7, zorder=1)


def diagonal(ax: Axes, low: float, high: float) -> None:
    ax.plot([low, high], [low, high], color=GREY, lw=0.7, zorder=1)


def shade(ax: Axes, x: np.ndarray, low: ArrayLike, high: ArrayLike, color: str = CHANCE) -> None:
    """A band for chance. Over a single value of `x` it is a bar."""
    if np.ptp(x):
        ax.fill_between(x, low, high, color=color, lw=0, zorder=0)
    else:
        ax.vlines(x, low, high, color=color, lw=14, zorder=0)


def stripe(ax: Axes, low: float, high: float) -> None:
    """A band for chance that is the same all along the horizontal axis."""
    ax.axhspan(low, high, color=CHANCE, lw=0, zorder=0)
    ax.margins(y=0.1)


def boxes(ax: Axes, edges: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """A band for chance that is level within each bin."""
    shade(ax, np.repeat(edges, 2)[1:-1], np.repeat(low, 2), np.repeat(high, 2))


def histogram(ax: Axes, edges: np.ndarray, heights: np.ndarray) -> None:
    """Bars in outline, so that a band shows behind them."""
    ax.stairs(heights, edges, color=BLUE, lw=1.5, zorder=3)
    ax.set_ylim(bottom=0)


def format_number(value: float | None) -> str:
    """To three significant digits, but with thousands written out."""
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:#.3g}".rstrip(".")


def _literal(texts: Sequence[str], width: int) -> tuple[list[str], dict[str, Any]]:
    """Users' texts, shortened, and the font properties under which they are drawn as written.

    A character that no installed font has is spelled as its code, which beats an empty box.
    """
    families, missing = _fonts_for(frozenset(c for c in "".join(texts) if not c.isascii()))
    spelled = [
        [ascii(c)[1:-1] if c in missing or not c.isprintable() else c for c in text]
        for text in texts
    ]
    font = {"parse_math": False, "usetex": False, "fontfamily": list(families)}
    return [_shortened(pieces, width) for pieces in spelled], font


def _shortened(pieces: list[str], width: int) -> str:
    """Cut from the middle, since a name's number or units come last."""
    widths = np.array([len(p) + (unicodedata.east_asian_width(p[0]) in "WF") for p in pieces])
    if widths.sum() <= width:
        return "".join(pieces)
    head, tail = ((side.cumsum() < width // 2).sum() for side in (widths, widths[::-1]))
    return "".join([*pieces[:head], "…", *pieces[-tail:]])


@functools.cache
def _fonts_for(characters: frozenset[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Installed font families that between them have these characters, and those that none has."""
    from matplotlib.font_manager import fontManager, get_font

    regular = [font for font in fontManager.ttflist if (font.style, font.weight) == ("normal", 400)]
    families, missing = {FONT: None}, characters
    for font in sorted(regular, key=lambda font: (font.name != FONT, font.name)):
        if not missing:
            break
        if font.name.startswith("Last Resort"):  # It has a box for every character.
            continue
        try:
            face = get_font(font.fname)
        except (OSError, RuntimeError):  # matplotlib's list of fonts can be stale.
            continue
        if found := {c for c in missing if face.get_char_index(ord(c))}:
            families[font.name], missing = None, missing - found
    return tuple(families), missing
