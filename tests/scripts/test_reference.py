import runpy
from pathlib import Path


def test_the_reference_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write_reference.py"))
    saved = script["PAGE"].read_text(encoding="utf-8")
    assert saved == script["page"](), "Run: python scripts/write_reference.py"
