import base64
import dataclasses
import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from uqflax import diagnostics
from uqflax.diagnostics.evidence import ClassEvidence, RegressionEvidence
from uqflax.diagnostics.verdict import Check, Verdict
from uqflax.report import Report, gallery, render, report_html
from uqflax.report.score_tables import format_estimate
from uqflax.report.typeset import Cell, Column, Table

pytestmark = pytest.mark.filterwarnings("error")
AWKWARD = "<script>\"'&amp; $\\x{$ é温"


class Page(HTMLParser):
    def __init__(self, **parts):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(render(Report(**{"title": "t", **parts})))
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style" and data.strip():
            self.texts.append(data.strip())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def undrawn(monkeypatch):
    """For tests of which pictures are chosen, not of how they look."""

    def draw(title, plot, *args, shape=gallery.QUARTER, detail=""):
        return gallery.Picture(title, plot.__name__, b"", shape, detail)

    monkeypatch.setattr(gallery, "draw", draw)


def with_z(z, **more):
    return RegressionEvidence.from_gaussian(z, np.zeros_like(z), 1.0, **more)


def test_a_full_page_is_self_contained_and_keeps_text_as_text(rng):
    name, x, half = AWKWARD, rng.random(40), np.full((40, 1), 0.7)
    evidence = with_z(
        rng.normal(size=40),
        names=[name],
        inputs={name: x},
        groups={name: [name] * 40},
        distance=x,
        epistemic_std=half,
        aleatoric_std=half,
    )
    page = Page(
        title=name,
        verdict=Verdict("fail", name, 40, (Check(name, name, True, 0.01, name),) * 2, (name,)),
        evidence=evidence,
        metrics={"targets": {name: {"levels": {"0.9": {"note": name}}}}},
        facts={name: name},
        notes=(name, "a\u202eb\ud800"),
        history=pd.DataFrame({"member": 0, "step": [1, 2], "training_loss": [1, np.nan]}),
        convergence=(name, name),
        chains={name: rng.normal(size=(2, 40))},
        loo=diagnostics.Loo(x, x, x, 0.7, x > 2),
        elpds={name: diagnostics.Elpd(x), "b": diagnostics.Elpd(2 * x)},
        ranks=diagnostics.check_ranks(np.zeros(40), 9, [name]),
        tables=[Table(name, name, [name], [Column(name, name, [Cell("1")])], name)],
        findings=[name],
    )
    assert "script" not in dict(page.tags)
    assert page.text.count("<script>") == page.text.count(name) > 15
    assert "a\\u202eb\\ud800" in page.texts
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert all(link.startswith(("#", "data:image/png;base64,")) for link in links)
    assert len(page.images) == 21
    assert sum(image["alt"].startswith(name) for image in page.images) == 8
    for image in page.images:
        png = io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))
        darkest, lightest = Image.open(png).convert("L").getextrema()
        assert darkest < 100 < lightest == 255


def test_a_title_is_enough():
    assert Page(title="Runs", history=pd.DataFrame()).texts == ["Runs", "uqflax report", "Runs"]


def test_the_verdict_and_its_failures_come_before_the_scores():
    checks = (
        Check("scale", "a", False, 0.9, "Fine."),
        Check("scale", "b", True, 0.02, "Narrow."),
        Check("mean", "b", True, 0.01, "Biased."),
    )
    levels = {
        "0.9": {"coverage": 0.875, "coverage_se": 0.033, "width": 2.5},
        "0.99": {"note": "N."},
    }
    scores = {"rmse": 0.31234, "rmse_se": 0.021, "r2": None, "levels": levels}
    page = Page(
        verdict=Verdict("fail", "Try --folds=5.", 100, checks, ()),
        metrics={"rows": 100, "targets": {"a": scores}},
    )
    assert "Fail Try --folds=5 . 'b': Biased." in page.text.partition("RMSE")[0]
    assert "RMSE 0.312 ± 0.021 R² undefined" in page.text
    assert "90% interval covers 87.5% ± 3.3% mean width 2.50" in page.text
    assert "99% interval covers too few rows" in page.text


@pytest.mark.parametrize(
    ("value", "error", "texts"),
    [
        (0.99934, 0.00012, ("0.99934", "0.00012")),
        (12345.6, 678.9, ("12,346", "679")),
        (3.21e-9, 4.56e-10, ("3.21e-09", "4.6e-10")),
        (100, 0, ("100", "0")),
        (1.5, None, ("1.50", "")),
    ],
)
def test_a_score_has_the_digits_that_its_error_supports(value, error, texts):
    assert format_estimate(value, error) == texts


def test_the_most_suspicious_targets_and_inputs_are_drawn_and_the_rest_named(undrawn, rng):
    z, inputs = rng.normal(size=(300, 15)), {f"x{i}": rng.normal(size=300) for i in range(200)}
    z[:, 13] *= np.where(inputs["x150"] > 0, 3, 1)
    z[:, 9] *= 0.5
    verdict = Verdict("fail", "No.", 300, (Check("slices", "y4", True, 0.01, "There.", "x99"),), ())
    evidence = with_z(z, inputs=inputs)
    sections = {s.heading: s for s in gallery.regression_sections(evidence, verdict.checks)}
    assert list(sections) == ["All targets", "y4", "y13", "y9"]
    assert sections["y13"].rows[2].pictures[0].title == "x150"
    assert sections["y4"].rows[2].pictures[0].title == "x99"
    page = Page(evidence=evidence, verdict=verdict)
    assert "Left out: y0, y1, y2, y3, y5" in page.text
    assert "Of 200, the 4 along which z strays most are drawn" in page.text
    assert len(page.images) == 1 + 3 * 15


def test_a_stuck_chain_comes_first(undrawn, rng):
    chains = {f"q{i}": rng.normal(size=(4, 50)) for i in range(10)}
    chains["q8"][0] = np.nan
    chains["q7"][0] += 5
    traces = gallery.chains_section(chains).rows[0].pictures
    assert [picture.title[:2] for picture in traces[:2]] == ["q8", "q7"]


def test_a_broken_target_is_named_and_not_drawn(undrawn, rng):
    evidence = with_z(rng.normal(size=(30, 2)), names=["good", "bad"])
    page = Page(evidence=dataclasses.replace(evidence, pit=evidence.pit * [1, np.nan]))
    assert "no pictures of bad" in page.text
    assert len(page.images) == 9


def test_an_infinite_sigma_leaves_the_pictures_of_z(undrawn, rng):
    evidence = with_z(rng.normal(size=30))
    page = Page(evidence=dataclasses.replace(evidence, std=evidence.std * np.inf))
    assert "σ is not finite" in page.text
    assert len(page.images) == 7


def test_a_single_row_is_drawn_without_a_warning():
    numbers = with_z(np.zeros(1), inputs={"gaps": [np.nan]})
    classes = ClassEvidence.from_probs([1], [1.0], sets={0.9: np.zeros((1, 2), bool)})
    assert [len(Page(evidence=evidence).images) for evidence in (numbers, classes)] == [8, 3]


def test_drawing_loads_matplotlib_late_and_leaves_it_as_it_was():
    script = """
import sys
from uqflax.diagnostics import ClassEvidence
from uqflax.report import Report, render
assert "matplotlib" not in sys.modules
import matplotlib
before = dict(dict.items(matplotlib.rcParams))
assert "<img" in render(Report(title="", evidence=ClassEvidence.from_probs([1], [0.6])))
assert dict(dict.items(matplotlib.rcParams)) == before
assert not {"jax", "matplotlib.pyplot", "scipy.stats"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_models_page_is_a_function_of_its_evaluation(real_report, undrawn, rng):
    evidence = with_z(rng.normal(size=30))
    evaluation = diagnostics.Evaluation(
        targets=evidence.names,
        verdict=diagnostics.judge(evidence),
        scores={"rows": 30, "rows_seen_in_fit": 2},
        evidence=evidence,
        convergence={"status": "pass", "summary": "They agree."},
        loo={"status": "fail", "summary": "High k."},
    )
    html = report_html(evaluation)
    assert html.startswith("<!doctype html>") and html.count("<img") == 9
    assert all(text in html for text in ("(2 seen in the fit)", "They agree.", "fail: High k."))
    assert report_html(dataclasses.replace(evaluation, saved_report="saved")) == "saved"
