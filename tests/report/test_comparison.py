import dataclasses
import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from tests.report.synthetic import NUMBERS, comparison
from uqflax import plots
from uqflax.errors import InputError
from uqflax.report import gallery, typeset

pytestmark = pytest.mark.filterwarnings("error")
AWKWARD = "=<b>[a](b) *x* $\\y{ #%&_^~|`--\n\x1b é温σ"


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    def draw(title, plot, *args, shape=gallery.QUARTER, detail=""):
        return gallery.Picture(title, plot.__name__, b"", shape, detail)

    monkeypatch.setattr(gallery, "draw", draw)


def changed(report, where, **columns):
    table = report.table.copy()
    for name, values in columns.items():
        table.loc[table["set"] == where, name] = values
    return dataclasses.replace(report, table=table)


def column(report, group, label):
    columns = report.page.tables[0].columns
    return next(c.cells for c in columns if c.group.startswith(group) and c.label.startswith(label))


def test_every_form_has_the_same_numbers_and_marks():
    report = changed(
        comparison("abc", failed=["d"]),
        "test",
        accuracy=[0.9, 0.91234, 0.8],
        accuracy_se=0.0056,
        accuracy_difference_margin=[0, 0.014, 0.004],
    )
    files = report.files()
    assert tuple(files) == report.FILES
    assert pd.read_csv(io.StringIO(files["comparison.csv"])).accuracy[1] == 0.91234
    assert "| a | *90.00* ± 0.56 |" in files["comparison.md"]
    assert "| b | **91.23** ± 0.56 |" in files["comparison.md"]
    assert r"b & \textbf{91.23}" in files["comparison.tex"]
    assert r"a & \underline{90.00}" in files["comparison.tex"]
    assert '"best">91.23<' in files["report.html"]
    assert all(cell in report.summary() for cell in ("90.00 ± 0.56~", "91.23 ± 0.56*"))
    assert all("d failed" in text for text in (report.summary(), *list(files.values())[1:]))
    assert "b cannot be told from a. c did worse than a." in files["comparison.md"]


def test_a_tie_with_the_best_of_a_column_allows_for_both_margins():
    ece, margins = [0.35, 0.1, 0.35, 0.45], [0, 0.2, 0.1, 0.1]
    report = changed(comparison("abcd"), "test", ece=ece, ece_difference_margin=margins)
    assert [cell.mark for cell in column(report, "", "ECE")] == ["", "best", "tied", ""]
    assert "c and d did worse" in report.summary()


def test_a_mean_over_sets_claims_no_independence_and_skips_no_set():
    report = comparison(shifts=["noise", "blur"])
    own = report.table.query("kind == 'shifted' and method == 'a'")
    cell = column(report, "Shifted", "NLL")[0]
    assert float(cell.value) == pytest.approx(own.nll.mean(), abs=1e-4)
    assert float(cell.error) == pytest.approx(own.nll_se.mean(), abs=1e-4)
    gap = column(changed(report, "blur_5", nll=[np.nan, 1]), "Shifted", "NLL")
    assert gap[0].value == "n/a" != gap[1].value


def test_scores_that_nothing_calibrated_are_said_to_be_raw():
    report = comparison()
    raw = dataclasses.replace(report, table=report.table.assign(raw_nll=report.table.nll))
    calibrated, raw = (each.files()["comparison.md"] for each in (report, raw))
    assert "Raw NLL" in calibrated and "all scores are raw" not in calibrated
    assert "Raw NLL" not in raw and "all scores are raw" in raw
    assert "Coverage (%)" in report.summary()


def test_a_large_study_fits_about_a_screen():
    shifts = [f"shift {i}" for i in range(19)]
    lines = comparison([f"method {i}" for i in range(8)], shifts, "xy").summary().splitlines()
    assert len(lines) < 45 and max(map(len, lines)) <= 100
    assert "7 more are in the CSV" in comparison("abcdefgh", shifts[:1], "x", "stuvwxyz").summary()


def test_severities_are_averaged_only_over_shifts_that_share_them():
    table = comparison(shifts=["noise", "blur"]).table
    ax = Figure().subplots()
    plots.score_vs_severity(ax, table.replace({"method": {"a": "_$a"}}), "nll")
    own = table[table.method == "b"].set_index("set").nll
    expected = [own["test"], *((own[f"noise_{i}"] + own[f"blur_{i}"]) / 2 for i in range(1, 6))]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expected)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_$a", "b"]

    uneven = table[table["set"] != "blur_5"]
    with pytest.raises(InputError, match="no severities in common"):
        plots.score_vs_severity(ax, uneven, "nll")
    (section,) = gallery.shift_sections({"y": uneven})
    assert [row.heading for row in section.rows] == ["noise", "blur"]


def awkward():
    names = [AWKWARD, "[b]"]
    return comparison(names, names, names, [AWKWARD, "t"], NUMBERS, failed=[AWKWARD + "!"])


def test_names_stay_text():
    report = awkward()
    csv, markdown, latex, html = report.files().values()
    assert pd.read_csv(io.StringIO(csv)).method[0] == f"'{AWKWARD}"
    assert not set("<[$\x1b") & set(markdown)
    assert "<b>[" not in html and "\x1b" not in html + latex + report.summary()
    assert (
        typeset.escape_latex("50% of $x_1 ≥ σ") == r"50\% of \$x\_1 \textbackslash{}u2265 $\sigma$"
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles(tmp_path, packages):
    every = typeset.escape_latex("".join(map(chr, range(0x400))))
    body = f"{awkward().files()['comparison.tex']}\n{every}\n"
    page = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (tmp_path / "a.tex").write_text(f"{page}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "a.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-500:]
