"""The manual's examples run, and its links lead somewhere."""

import ast
import importlib
import re

import pytest

from tests.examples import FENCED, PAGES, ROOT, SLOW_PAGES, examples, run

EXTENDING = ROOT / "docs" / "extending.md"
PRIVATE = re.compile(r"_(?!_|replace$|asdict$)")  # A named tuple's methods are public.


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


def marked(page):
    return pytest.param(page, id=name(page), marks=[pytest.mark.slow] * (page in SLOW_PAGES))


def uqflax_names(code):
    """Each (module, name) that the code imports from uqflax, or reads as `uq.name`."""
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("uqflax"):
                yield from ((module, alias.name) for alias in node.names)
            case ast.Import():
                paths = [alias.name for alias in node.names if alias.name.startswith("uqflax.")]
                yield from (tuple(path.rsplit(".", 1)) for path in paths)
            case ast.Attribute(value=ast.Name(id="uq" | "uqflax")):
                yield "uqflax", node.attr
            case ast.Attribute(attr=attribute) if PRIVATE.match(attribute):
                yield "uqflax", attribute


def is_public(module, name):
    """Whether the package, or a package right below it, exports the name."""
    return module.count(".") <= 1 and name in getattr(
        importlib.import_module(module), "__all__", ()
    )


@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
@pytest.mark.parametrize("page", [marked(p) for p in PAGES if examples(p) and p != EXTENDING])
def test_examples_run(page, tmp_path, monkeypatch):
    run(examples(page), page, tmp_path, monkeypatch)


@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
def test_extensions_run_with_public_names_alone(tmp_path, monkeypatch):
    used = set(uqflax_names("".join(examples(EXTENDING))))
    assert ("uqflax", "Likelihood") in used
    assert [each for each in used if not is_public(*each)] == []
    run(examples(EXTENDING), EXTENDING, tmp_path, monkeypatch)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [name(page) for page in PAGES[1:] if f"]({name(page)})" not in readme] == []


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("experiments/**/*.md"))], ids=name
)
def test_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if ":" not in link and not resolves(link, page)] == []
