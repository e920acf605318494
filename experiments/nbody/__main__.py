"""An emulator of star clusters, from start to end. docs/tutorial.md walks through it.

python -m experiments.nbody
"""

from absl import app

import uqflax as uq
from experiments.nbody import extrapolation, methods, next_runs, recovery, scatter
from experiments.nbody.bench import Bench
from experiments.study import Study


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    uq.use_all_cores()
    bench = Bench(Study.from_flags("nbody"))
    for part in (methods, scatter, extrapolation, next_runs, recovery):
        part.report(bench)
    print(f"\nThe pictures are in {bench.study.directory}.")


if __name__ == "__main__":
    app.run(main)
