"""What the commands that use a saved model share."""

from uqflax.cli.flags import Values, build
from uqflax.data.reading import Reading
from uqflax.data.sources import Source
from uqflax.model import Model, load
from uqflax.options import Options, option


class Saved(Options):
    workdir: str = option("", "The directory that fit wrote.")
    coverage: float = option(0.9, "Of the conformal intervals or sets.", above=0, below=1)


def open_model(values: Values) -> Model:
    build(Source, values, ["data"])
    return load(build(Saved, values, ["workdir"]).workdir)


def open_data(model: Model, values: Values) -> tuple:
    """`(x, y)` as `Source.open` gives them."""
    # The fit's missing markers still hold. How this file is written is guessed afresh.
    missing = (*model.reading.missing, *values.get("missing", ()))
    return build(Source, values).open(build(Reading, values | {"missing": missing}))
