"""A paper's table as Markdown, LaTeX or plain text. In each, users' text stays text."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

MARKUP = r"[<>&|\\`*~$\[\]]|(?<![^\W_])_|_(?![^\W_])|^[#+-]"  # An underscore within a word is none.
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
GREEK += " upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
TEX_SYMBOLS = {
    **{c: "\\" + c for c in "#$%&_{}"},
    **{c: f"{{{c}}}" for c in "[]*"},  # After a line break, they would be read as its options.
    **{c: f"${c}$" for c in "<>|"},
    **{
        unicodedata.lookup(
            f"greek {'small' if name.islower() else 'capital'} letter {name.replace('mb', 'm')}"
        ): f"$\\{name}$"
        for name in GREEK.split()
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r'\texttt{"}',
    "-": "-{}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}
UNKNOWN_TO_TEX = re.compile(f"[^ -~°²³µÀ-ÏÑ-Ýß-ïñ-ýÿ{re.escape(''.join(TEX_SYMBOLS))}]")
TEX_PREAMBLE = "% Needs \\usepackage{booktabs}. With graphicx, wide tables shrink to fit the line."
TEX_TABLE = r"""\begin{table}[htbp]
\centering\small\setlength{\tabcolsep}{4pt}
\caption{%s}\smallskip
\providecommand{\resizebox}[3]{#3}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{l%s}
\toprule
%s
\midrule
%s
\bottomrule
\end{tabular}}
\end{table}"""


class Cell(NamedTuple):
    value: str  # never a user's text
    error: str = ""
    mark: str = ""  # "best", "tied" with the best, or nothing


class Column(NamedTuple):
    group: str  # a heading over neighbouring columns, or nothing
    label: str
    cells: Sequence[Cell]


class Table(NamedTuple):
    title: str
    corner: str  # what the rows are
    names: Sequence[str]  # of the rows
    columns: Sequence[Column]
    note: str = ""

    @property
    def groups(self) -> list[tuple[str, list[Column]]]:
        return [(g, list(each)) for g, each in itertools.groupby(self.columns, lambda c: c.group)]

    @property
    def rows(self) -> list[tuple[str, list[Cell]]]:
        return [(name, [c.cells[i] for c in self.columns]) for i, name in enumerate(self.names)]


def as_markdown(table: Table) -> str:
    """The best are bold, and those tied with them italic."""

    def text(cell: Cell) -> str:
        stars = {"best": "**", "tied": "*"}.get(cell.mark, "")
        return " ± ".join(filter(None, [stars + cell.value + stars, cell.error]))

    head = [table.corner, *(": ".join(filter(None, [c.group, c.label])) for c in table.columns)]
    rows = [
        list(map(escape_markdown, head)),
        [":--", *["--:"] * len(table.columns)],
        *([escape_markdown(name), *map(text, cells)] for name, cells in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    parts = [f"## {escape_markdown(table.title)}", grid, escape_markdown(table.note)]
    return "\n\n".join(filter(None, parts))


def as_latex(table: Table) -> str:
    """A float with booktabs' rules. The best are bold, and those tied with them underlined."""

    def text(cell: Cell) -> str:
        value = cell.value.replace("-", "$-$")
        if cell.mark:
            value = f"\\{'textbf' if cell.mark == 'best' else 'underline'}{{{value}}}"
        error = cell.error.replace("-", "$-$")
        return rf"{value}\,{{\scriptsize$\pm$\,{error}}}" if error else value

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    head = [line([escape_latex(table.corner), *(escape_latex(c.label) for c in table.columns)])]
    if any(column.group for column in table.columns):
        spans, rules, first = [""], "", 2
        for group, columns in table.groups:
            spans.append(rf"\multicolumn{{{len(columns)}}}{{c}}{{{escape_latex(group)}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + len(columns) - 1}}}"
            first += len(columns)
        head = [line(spans), rules, *head]
    body = [line([escape_latex(name), *map(text, cells)]) for name, cells in table.rows]
    caption = escape_latex(f"{table.title}. {table.note}")
    return TEX_TABLE % (caption, "r" * len(table.columns), "\n".join(head), "\n".join(body))


def as_text(table: Table, width: int) -> str:
    """In parts of at most `width` characters, where names allow. * is best, and ~ tied with it."""

    def aligned(column: Column) -> list[str]:
        texts = [
            " ± ".join(filter(None, cell[:2])) + {"best": "*", "tied": "~"}.get(cell.mark, " ")
            for cell in column.cells
        ]
        return _padded([column.label.rstrip(" ↑↓") + " ", *texts], right=True)

    def blocks() -> Iterator[list[str]]:
        """A group's columns stay side by side if they fit."""
        for group, columns in table.groups:
            for part in _side_by_side(list(map(aligned, columns)), room):
                yield _padded([group, *part] if has_groups else part, right=False)

    has_groups = any(column.group for column in table.columns)
    names = _padded([*[""] * has_groups, table.corner, *table.names], right=False)
    room = width - cell_len(names[0]) - 4
    parts = [
        "\n".join(f"  {name}  {line}".rstrip() for name, line in zip(names, part, strict=True))
        for part in _side_by_side(list(blocks()), room)
    ]
    return f"{_one_line(table.title)}\n" + "\n\n".join(parts)


def escape_markdown(text: str) -> str:
    """On one line, with character references for all that could be markup."""
    return re.sub(MARKUP, lambda match: f"&#{ord(match[0])};", _one_line(text))


def escape_latex(text: str) -> str:
    """On one line. A character that pdfLaTeX's default fonts lack is spelled as its code."""
    text = unicodedata.normalize("NFC", _one_line(text))
    spelled = UNKNOWN_TO_TEX.sub(lambda match: ascii(match[0])[1:-1], text)
    return spelled.translate(str.maketrans(TEX_SYMBOLS))


def spell_controls(text: str) -> str:
    """Escaping leaves control characters in, and some could reorder the text around them."""
    return "".join(c if c.isprintable() or c.isspace() else ascii(c)[1:-1] for c in text)


def _one_line(text: str) -> str:
    return " ".join(spell_controls(text).split())


def _padded(texts: Sequence[str], right: bool) -> list[str]:
    texts = [text if text.isprintable() else _one_line(text) for text in texts]
    width = max(map(cell_len, texts))
    gaps = (" " * (width - cell_len(text)) for text in texts)
    return [gap + text if right else text + gap for text, gap in zip(texts, gaps, strict=True)]


def _side_by_side(blocks: Sequence[list[str]], width: int) -> list[list[str]]:
    """Blocks of padded lines, joined for as long as they fit."""
    joined = list(blocks[:1])
    for block in blocks[1:]:
        wider = [f"{left}  {right}" for left, right in zip(joined[-1], block, strict=True)]
        joined[-1:] = [wider] if cell_len(wider[0]) <= width else [joined[-1], block]
    return joined
