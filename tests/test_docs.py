"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import uqflax as uq

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each Python block, padded so that a traceback gives its line on the page."""
    text = page.read_text(encoding="utf-8")
    blocks = [block for block in FENCED.finditer(text) if block["language"] == "python"]
    return ["\n" * text.count("\n", 0, block.start("code")) + block["code"] for block in blocks]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def short_training(monkeypatch):
    """Batch that leave `steps` to its default take few."""
    for_rows = uq.Training.for_rows

    def shortened(training, *args, **options):
        return for_rows(training.replace(steps=training.steps or 100), *args, **options)

    monkeypatch.setattr(uq.Training, "for_rows", shortened)


def marked(page):
    """Other tests run what these pages show, and chains are slow to compile."""
    is_slow = page.name in ("bayesian.md", "model_checks.md", "sbc.md")
    return pytest.param(page, id=name(page), marks=[pytest.mark.slow] * is_slow)


@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
@pytest.mark.parametrize("page", list(map(marked, filter(examples, PAGES))))
def test_examples_run(page, short_training, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uq, "use_all_cores", lambda: None)  # The tests have set up their devices.
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if ":" not in link and not resolves(link, page)] == []
