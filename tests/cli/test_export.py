from pathlib import Path

import onnxruntime
import pandas as pd
import pytest


def test_the_file_gives_the_columns_of_predict(uqflax, workdir):
    line = f"export --workdir={workdir} --output=emulator.onnx --coverage=0.9"
    Path("emulator.onnx").write_text("old")
    assert uqflax(line).refuses("emulator.onnx exists")
    assert uqflax(line, "--overwrite").err.startswith("Wrote emulator.onnx")
    uqflax(f"predict --workdir={workdir} --data=new.csv --output=p.csv")
    expected, names = pd.read_csv("p.csv"), ["mean", "std", "lower", "upper"]
    x = expected[["mass", "radius"]].to_numpy()
    found = onnxruntime.InferenceSession("emulator.onnx").run(names, {"x": x})
    for name, values in zip(names, found, strict=True):
        assert values.ravel() == pytest.approx(expected[f"energy_{name}"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--output is needed"),
        ("--output=emulator.csv", "End its name in .onnx"),
        ("--output=emulator.onnx --coverage=90", "coverage must be"),
    ],
)
def test_bad_flags(uqflax, workdir, flags, message):
    assert uqflax(f"export --workdir={workdir} {flags}").refuses(message)
