"""Test the tests: what each diagnostic says in cases whose truth is known.

python -m experiments.diagnostics [--parts=verdict,chains,k_hat,ranks,outlier,sbc] [--quick]
"""

from absl import app, flags

import uqflax as uq
from experiments.diagnostics import (
    chain_rates,
    k_hat_rates,
    outlier,
    rank_rates,
    sbc,
    verdict_rates,
)
from experiments.study import Study, print_table

EVERY_PART = {
    "verdict": verdict_rates.tables,
    "chains": chain_rates.tables,
    "k_hat": k_hat_rates.tables,
    "ranks": rank_rates.tables,
    "outlier": outlier.tables,
    "sbc": sbc.tables,
}
PARTS = flags.DEFINE_list("parts", list(EVERY_PART), "Which parts of the study to run.")
flags.register_validator(
    PARTS, lambda parts: set(parts) <= set(EVERY_PART), f"Choose from {', '.join(EVERY_PART)}."
)


def main(_: list[str]) -> None:
    uq.use_all_cores()
    study = Study.from_flags("diagnostics")
    for part in PARTS.value:
        for title, table in EVERY_PART[part](study).items():
            print_table(title, table)


if __name__ == "__main__":
    app.run(main)
