"""500 SBC replicates of a small network by MCMC, against the same compiled fit called in a loop.

python -m experiments.speed.sbc
"""

import time

import uqflax as uq
from experiments.speed.timing import print_header, print_row

REPLICATES, LOOPED = 500, 25
FITS: list[tuple] = []


class Recorded(uq.MCMC):
    """The default sampler. It keeps what it was asked to fit, so that the loop can fit the same."""

    def fit(self, data, tasks, runtime):
        FITS.append((data, tasks))
        return super().fit(data, tasks, runtime)


def fit_alone(data, tasks, place: int) -> None:
    part = slice(place, place + 1)
    scaler = data.scaler._make(array[part] for array in data.scaler)
    one = data._replace(scaler=scaler, rows=data.rows[part], y=data.y[part])
    uq.MCMC.fit(tasks[place].recipe.method, one, tasks[part], None)


def timed(call) -> tuple:
    """The result, the seconds on the clock, and the seconds of all cores."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    uq.use_all_cores()
    result, *batch = timed(lambda: uq.studies.sbc(method=Recorded(), replicates=REPLICATES))
    ((data, tasks),) = FITS
    fit_alone(data, tasks, 0)  # compiles
    _, *subset = timed(lambda: [fit_alone(data, tasks, place) for place in range(LOOPED)])
    loop = [seconds * REPLICATES / LOOPED for seconds in subset]

    print_header(f"{REPLICATES} replicates", "Seconds", "CPU seconds")
    print_row(["One batch, with compiling, simulating and ranking", *(f"{s:.0f}" for s in batch)])
    print_row([f"A loop of compiled fits, from {LOOPED} of them", *(f"{s:.0f}" for s in loop)])
    print_row(["Speed-up", *(f"{a / b:.1f}×" for a, b in zip(loop, batch, strict=True))])
    print(f"\n{result}\n{result.summary}")


if __name__ == "__main__":
    main()
