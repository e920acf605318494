import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small

PARTS = ["mean", "median", "std", "epistemic_std", "aleatoric_std", "lower", "upper"]


def test_one_row_for_each_row_after_its_own_columns(uqflax, workdir):
    new = small.table(20, seed=1).assign(name="007")[["radius", "name", "mass"]]
    new.loc[3, "mass"] = 50
    new.to_csv("new.csv", index=False)
    status, out, err = uqflax(f"predict --workdir={workdir} --data=new.csv --coverage=0.8")
    assert status == 0
    assert "1 lie far from the training rows" in err
    written = pd.read_csv(io.StringIO(out), dtype={"name": str})
    assert list(written) == [*new, *(f"energy_{part}" for part in PARTS), "extrapolating"]
    pd.testing.assert_frame_equal(written[list(new)], new)
    model, x = uq.load(workdir), new[["mass", "radius"]].to_numpy()
    p = model.predict(x)
    expected = p.mean, p.median, p.std, p.epistemic_std, p.aleatoric_std, *model.interval(x, 0.8)
    np.testing.assert_allclose(written.filter(like="energy_").T, expected)
    assert written.extrapolating[3]


@pytest.mark.parametrize(
    ("name", "read"), [("p.tsv", pd.read_table), ("a/p.parquet", pd.read_parquet)]
)
def test_output_formats(uqflax, workdir, name, read):
    line = f"predict --workdir={workdir} --data=new.csv"
    assert uqflax(f"{line} --output={name}").out == ""
    expected = pd.read_csv(io.StringIO(uqflax(line).out))
    np.testing.assert_allclose(read(name).energy_mean, expected.energy_mean)


def test_formulas_stay_text_and_numbers_stay_numbers(uqflax, workdir):
    cells = ["=1+1", "@SUM(A1)", "+A1", "-A1", "-1.5", "-", "a=b"]
    small.table(7).assign(**{"=note": cells}).to_csv("new.csv", index=False)
    written = pd.read_csv(io.StringIO(uqflax(f"predict --workdir={workdir} --data=new.csv").out))
    assert written["'=note"].tolist() == ["'" + cell for cell in cells[:4]] + cells[4:]


def test_decimal_commas_give_the_same_file(uqflax, workdir):
    small.table(20, seed=1).to_csv("german.csv", index=False, sep=";", decimal=",")
    plain, german = (
        uqflax(f"predict --workdir={workdir} --data={n}.csv") for n in ("new", "german")
    )
    assert german.out == plain.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mass,radios\n0.1,0.2\n", "'radius'"),
        ("mass,radius\n0.1,0.2\n0.1,big\n", "line 3, has 'big'"),
        ("mass,radius\n0.1,0.2\n,0.3\n", "saw no missing value"),
        ("mass,radius,energy_mean\n0.1,0.2,3\n", "already has a column 'energy_mean'"),
    ],
)
def test_bad_rows_write_nothing(uqflax, workdir, text, message):
    Path("new.csv").write_text(text)
    assert uqflax(f"predict --workdir={workdir} --data=new.csv --output=p.csv").refuses(message)
    assert not Path("p.csv").exists()


def test_a_failed_write_fails(uqflax, workdir):
    line = f"predict --workdir={workdir} --data=new.csv --output=runs.csv/p.csv"
    assert uqflax(line).refuses("runs.csv", status=1)


def test_classes(uqflax):
    for name in ("runs.csv", "new.csv"):
        frame = pd.read_csv(name)
        frame.assign(energy=small.labels(frame.energy)).to_csv(name, index=False)
    assert (
        "Accuracy" in uqflax("fit --data=runs.csv --target=energy --workdir=out", *small.FLAGS).out
    )
    written = pd.read_csv(io.StringIO(uqflax("predict --workdir=out --data=new.csv").out))
    added = ["predicted", "p_high", "p_low", "p_middle", "set"]
    assert list(written)[3:] == [*(f"energy_{part}" for part in added), "extrapolating"]
    metrics = json.loads(uqflax("evaluate --workdir=out --data=new.csv --json").out)
    assert {"accuracy", "nll", "ece"} <= metrics.keys()
    assert metrics["accuracy"] == (written.energy == written.energy_predicted).mean()
    in_set = [row.energy in row.energy_set.split("|") for row in written.itertuples()]
    assert metrics["coverage"] == np.mean(in_set)


def test_a_file_without_the_known_errors_is_warned_of(uqflax):
    small.table().assign(sd=0.5).to_csv("runs.csv", index=False)
    uqflax("fit --data=runs.csv --target=energy --errors=sd --workdir=out", *small.FLAGS)
    assert "lack 'sd'" in uqflax("predict --workdir=out --data=new.csv").err
    assert "Warning" not in uqflax("predict --workdir=out --data=runs.csv").err
