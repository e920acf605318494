"""Memory and traffic on 256 chips, read from the compiled training block. Nothing is run.

    python -m experiments.speed.projection

256 CPU devices stand in for the chips, so the compiler is XLA's for CPUs. The members are those of
"huge". `fit` would allocate them, so this alone of the benchmarks calls the engine itself.
"""

import math
import re

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import uqflax as uq
from experiments.speed.timing import print_header, print_row
from experiments.speed.workloads import WORKLOADS
from uqflax.data.dataset import Dataset
from uqflax.data.splits import NO_ROWS, Split
from uqflax.engine.feed import DeviceData
from uqflax.engine.loop import compile_program
from uqflax.engine.mesh import AXIS, Layout
from uqflax.engine.sgd import SGD
from uqflax.engine.task import Task, replicate
from uqflax.model.config import Config
from uqflax.model.train import tasks_for

CHIPS, BLOCK_STEPS, WORK = 256, 100, WORKLOADS["huge"]
COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("


def size(arrays: object) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def exchanged(program: str) -> int:
    """The bytes that one chip gets from each collective in the program's text, summed."""
    results = " ".join(re.findall(COLLECTIVE, program))
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", results)
    )


def figures(data: DeviceData, task: Task, members: int, data_axis: int) -> dict[str, str]:
    layout, stacked = Layout.balanced(members, None, data_axis), replicate([task], members)
    slots = layout.slots()[0]

    def like(arrays: object, *spec: str) -> object:
        sharding = NamedSharding(layout.mesh, PartitionSpec(*spec))
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays
        )

    block = compile_program(SGD(validation_rows=int(stacked.window_size.max())), layout.mesh)
    given = like(data), like(jax.tree.map(lambda a: a[slots % members], stacked), AXIS)
    states = like(block.start.eval_shape(*given, {}), AXIS)
    steps = np.arange(BLOCK_STEPS, dtype=np.int32)
    lowered = block.advance.lower(*given, like(slots < members, AXIS), states, steps, None, {})
    program = lowered.compile()
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    sizes = {
        "Held on a chip, with the data": held,
        "Temporary, on a chip": memory.temp_size_in_bytes,
        "Collectives, to a chip in a step": exchanged(program.as_text()),
        "Records, to each host in a block": size(lowered.out_info[1]),
        "One checkpoint, from all hosts": size(states),
        "Final weights": size(states.best_weights),
    }
    shape = f"{layout.mesh.shape[AXIS]} × {data_axis}"
    placed = {"Replica axis × data axis": shape, "Members on a chip": str(layout.chunk)}
    return placed | {name: in_words(count) for name, count in sizes.items()}


def in_words(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.3g} {['B', 'kB', 'MB', 'GB'][power]}"


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", CHIPS)
    data = Dataset.read(*WORK.data())
    config = Config(
        network=uq.MLP(width=WORK.width, depth=WORK.depth, activation="relu"),
        training=uq.Training(batch_size=WORK.batch_size, precision="bfloat16"),
    )
    split = Split(data.usable, NO_ROWS, NO_ROWS)
    (task,) = tasks_for(config.resolve(data, [split]), data, split)
    resident = DeviceData.from_tasks(data.x, [task])
    columns = figures(resident, task, 1000, data_axis=1), figures(resident, task, 32, data_axis=8)
    print_header(f"Projection for {CHIPS} chips", "1,000 members", "32 members")
    for name in columns[0]:
        print_row([name, *(column[name] for column in columns)])


if __name__ == "__main__":
    main()
