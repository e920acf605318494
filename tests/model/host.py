"""One process of test_hosts.py: python -m tests.model.host DIRECTORY JOB DEVICES [PORT PROCESS]"""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils

import uqflax as uq
from experiments.speed import memory
from tests.small import SETTINGS, curve, fit
from uqflax.engine import placement
from uqflax.report import page

MCMC = uq.MCMC(chains=3, draws=8, warmup=8, thin=1, step_size=0.02)
SHORT = {"training": SETTINGS["training"].replace(steps=60)}
SQUARE = SHORT | {"method": MCMC, "network": uq.MLP(width=32, depth=2)}  # 1,024 values are split
POSTERIORS = {
    "sghmc": uq.SGHMC(chains=2, draws=6, thin=2, warmup_cycles=0),
    "laplace": uq.Laplace(curvature="diagonal", draws=24),
    "swag": uq.SWAG(draws=12, snapshots=4, snapshot_every=2),
    "variational": uq.Variational(draws=12),
    "sngp": uq.SNGP(members=2, draws=12),
}


class Signal(uq.Listener):
    """Sends this process a signal at a step of a stage."""

    def __init__(self, number, stage, step):
        self.number, self.at = number, (stage, step)

    def block(self, block):
        if (block.stage, block.step) == self.at:
            signal.raise_signal(self.number)


class Kernels(Signal):
    """Also keeps the members' square kernels, as they were when it last saw them."""

    def networks(self, block, networks):
        self.seen = np.stack([network.hidden[1].kernel[...] for network in networks])


@contextlib.contextmanager
def gathered():
    """A list of the bytes of each array that hosts gather meanwhile."""
    sizes, gather = [], multihost_utils.process_allgather

    def recording(array, **options):
        sizes.append(array.nbytes)
        return gather(array, **options)

    with mock.patch.object(multihost_utils, "process_allgather", recording):
        yield sizes


def held(model):
    """The bytes of a model's draws that this host can reach, and those of all."""
    arrays = jax.tree.leaves(model.predictor.draws.arrays)
    own = [
        sum({str(shard.index): shard.data.nbytes for shard in a.addressable_shards}.values())
        if isinstance(a, jax.Array)
        else a.nbytes
        for a in arrays
    ]
    return sum(own), sum(array.nbytes for array in arrays)


def outcome(model):
    p = model.predict(curve(20, seed=1)[0])
    return np.stack([p.mean, p.std])


def fit_sharded(root, process):
    """Chains that span both hosts are stopped while they sample, resumed, saved and loaded."""
    saved = {"hardware": uq.Hardware(model_axis=4), "workdir": root / "sharded"}
    log = Kernels(signal.SIGTERM, 1, 22)  # Only the first host is told of blocks.
    with gathered() as sizes:
        try:
            fit(*curve(), **SQUARE, **saved, log=log)
        except uq.Stopped as stop:
            status = stop.status
        if not process:
            shutil.copytree(root / "sharded", root / "stopped")
        model = fit(*curve(), **SQUARE, **saved)
        loaded = uq.load(root / "sharded", hardware=saved["hardware"])
    found = {"outcome": outcome(model), "held": [held(model), held(loaded)], "gathered": sizes}
    np.savez(root / f"sharded-{process}", **found, status=status, seen=getattr(log, "seen", []))


def fit_posteriors(root, process):
    hardware = uq.Hardware(model_axis=4)
    for name, method in POSTERIORS.items():
        # Draws are made one at a time, as those of a large network are.
        with mock.patch.object(placement, "CHUNK_VALUES", 1), gathered() as sizes:
            model = fit(*curve(), **SQUARE | {"method": method}, hardware=hardware)
            model.save(root / name)
            loaded = uq.load(root / name, hardware=hardware)
        found = {"outcome": outcome(loaded), "held": [held(model), held(loaded)]}
        np.savez(root / f"{name}-{process}", **found, gathered=[0, *sizes])


def fit_large(root):
    limit = 8 * memory.ROOM
    for name, room in memory.ROOMS.items():
        with memory.peaks() as peaks:
            model = memory.fit(name, 8 * room, workdir=root / name)
            np.save(root / name, memory.outcome(model))
        (root / f"{name}.json").write_text(json.dumps(peaks))
    with contextlib.suppress(uq.Stopped):
        memory.fit("ensemble", limit, workdir=root / "stopped", log=Signal(signal.SIGTERM, 0, 5))


def resume_large(root, process):
    """With as much memory in all as the 8 devices had."""
    limit = 8 * memory.ROOM / jax.process_count()
    model = memory.fit("ensemble", limit, workdir=root / "stopped")
    hardware = uq.Hardware(memory_gb=limit / 1e9)
    loaded = uq.load(root / "stopped", network=memory.Deep, hardware=hardware)
    for each in (model, loaded):
        kernel = each.predictor.draws.weights.params["layers.0.kernel"]
        assert kernel.sharding.spec[1] == "model"  # as annotated
        assert kernel.is_fully_addressable == (jax.process_count() == 1)
    np.save(root / f"resumed-{process}", [memory.outcome(model), memory.outcome(loaded)])


def main(directory, job, devices, port=None, process=0):
    jax.config.update("jax_num_cpu_devices", int(devices))
    jax.config.update("jax_disable_most_optimizations", True)
    if port:
        uq.join_hosts(f"127.0.0.1:{port}", 2, int(process))
    page.render = lambda report: ""
    root = Path(directory)

    def keep(name, **changes):
        np.save(root / f"{job}-{name}-{process}", outcome(fit(*curve(), **SHORT | changes)))

    saved = {"workdir": root / "mcmc", "method": MCMC, "checkpoint_every": 0}
    if job == "first":
        keep("ensemble", hardware=uq.Hardware(data_axis=4))  # Each batch spans both hosts.
        keep("streamed", hardware=uq.Hardware(stream=True))
        keep("mcmc", method=MCMC)
        try:  # Only the first host listens, so only it gets the signal.
            keep("never", log=Signal(signal.SIGTERM, 0, 20), **saved)
        except uq.Stopped as stop:
            (root / f"stopped-{process}").write_text(str(stop.status))
        keep("never", log=Signal(signal.SIGKILL, 1, 5), **saved)
    elif job == "again":
        keep("mcmc", **saved)
    elif job == "sharded":
        fit_sharded(root, int(process))
    elif job == "posteriors":
        fit_posteriors(root, process)
    elif job == "large":
        fit_large(root)
    elif job == "resume":
        resume_large(root, process)
    else:
        keep("ensemble")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:  # JAX's own exit would wait for the dead host.
        sys.excepthook(*sys.exc_info())
        os._exit(1)
