"""Find and run the Python examples of Markdown pages."""

import os
import re
from pathlib import Path

import uqflax as uq

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Other tests run what these show, and each compiles programs of its own.
SLOW_PAGES = [
    ROOT / "docs" / f"{name}.md"
    for name in ("emulators", "methods", "networks", "posteriors", "recipes", "stacks", "tutorial")
]
FENCED = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page, section=None):
    """Each Python block, padded so that a traceback gives its line on the page."""
    text = page.read_text(encoding="utf-8")
    start, end = 0, len(text)
    if section:
        start, end = re.search(rf"^## {section}\n.*?(?=^## |\Z)", text, re.M | re.S).span()
    blocks = [block for block in FENCED.finditer(text, start, end) if block["language"] == "python"]
    return ["\n" * text.count("\n", 0, block.start("code")) + block["code"] for block in blocks]


def run(blocks, page, tmp_path, monkeypatch):
    """Run the blocks in order, as one script. Fits that leave `steps` to its default take 100.

    A default stack is a quick one, except in the long run.
    """
    resolve = uq.Training.resolve

    def shortened(training, *args, **options):
        return resolve(training.replace(steps=training.steps or 100), *args, **options)

    monkeypatch.setattr(uq.Training, "resolve", shortened)
    monkeypatch.setattr(uq, "use_all_cores", lambda: None)  # The tests have set up their devices.
    monkeypatch.setattr("uqflax.model.candidates.STEPS", 120)
    if not os.getenv("UQFLAX_TEST_ALL"):
        monkeypatch.setattr("uqflax.model.fit.Stack", lambda: uq.Stack(effort="quick"))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, page, "exec"), namespace)
    return namespace
