import io
from pathlib import Path

import pandas as pd
import pytest


@pytest.mark.usefixtures("real_report")
def test_it_writes_indices_and_pictures_and_replaces_neither(uqflax, workdir):
    line = f"sensitivity --workdir={workdir} --samples=512"
    done = uqflax(line, "--output=indices.csv", "--report=page.html")
    table = pd.read_csv("indices.csv", index_col="input")
    assert table.total["mass"] > 0.85 > 0.15 > table.total["radius"]
    assert f"{table.total['mass']:.3f} ± {table.total_se['mass']:.3f}" in done.out
    assert Path("page.html").read_text().count("<img") == 3
    assert uqflax(line, "--output=indices.csv").refuses("indices.csv exists")
    assert uqflax(line, "--report=page.html").refuses("page.html exists")
    assert uqflax(line, "--output=a.csv", "--report=a.csv").refuses("the same file")


def test_standard_output_holds_only_the_table(uqflax, workdir):
    done = uqflax(f"sensitivity --workdir={workdir} --samples=512 --bounds=mass=0 --target=energy")
    assert pd.read_csv(io.StringIO(done.out)).total.round(1).tolist() == [0, 1]
    assert "Shares of the variance" in done.err
