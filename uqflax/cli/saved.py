"""What the commands that use a saved model share."""

import sys

from uqflax.cli.flags import Values, build
from uqflax.data.reading import Reading
from uqflax.data.sources import Source
from uqflax.model import Model, load
from uqflax.options import Options, option


class Loading(Options):
    workdir: str = option("", "The directory that fit wrote.")
    trust_code: bool = option(
        False, "Import the network, likelihood or method of your own that the run names."
    )

    def load(self) -> Model:
        if self.trust_code:
            sys.path.append("")  # finds that code in the working directory
        return load(self.workdir, trust_code=self.trust_code)


class Saved(Loading):
    coverage: float = option(0.9, "Of the conformal intervals or sets.", above=0, below=1)


def open_model(values: Values) -> Model:
    build(Source, values, ["data"])
    return build(Saved, values, ["workdir"]).load()


def open_data(model: Model, values: Values) -> tuple:
    """`(x, y)` as `Source.open` gives them."""
    # The fit's missing markers still hold. How this file is written is guessed afresh.
    missing = (*model.reading.missing, *values.get("missing", ()))
    return build(Source, values).open(build(Reading, values | {"missing": missing}))
