"""Write a model as one ONNX file, in physical units, for C++ or any other code that has no JAX.

uqflax export --workdir=out --output=emulator.onnx

  --workdir         The directory that fit wrote.
  --output          The .onnx file to write.
  --overwrite       Replace the output file if it exists.
  --coverage        Add the bounds of conformal intervals, at a coverage such as 0.9.
  --trust_code      Import the network, likelihood or method of your own that the run names.
"""

from uqflax.cli.flags import Common, Values, build, flags_of
from uqflax.cli.predict import DEVICE_FLAGS, load_model
from uqflax.cli.printing import say
from uqflax.model.export import check_path
from uqflax.options import Options, option


class Exporting(Options):
    output: str = option("", "The .onnx file to write.")
    coverage: float | None = option(
        None, "Add the bounds of conformal intervals, at a coverage such as 0.9.", above=0, below=1
    )


FLAGS = {
    "Export": [*flags_of(Common, only="workdir trust_code overwrite"), *flags_of(Exporting)],
    **DEVICE_FLAGS,
}


def main(values: Values) -> None:
    common, options = build(Common, values, ["workdir"]), build(Exporting, values, ["output"])
    check_path(options.output, common.overwrite)
    load_model(values).export(options.output, overwrite=common.overwrite, coverage=options.coverage)
    say(f"Wrote {options.output}, which agrees with predict under onnxruntime.", error=True)
