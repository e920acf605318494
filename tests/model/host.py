"""One process of test_hosts.py: python -m tests.model.host DIRECTORY JOB DEVICES [PORT PROCESS]"""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np

import uqflax as uq
from tests.small import SETTINGS, curve, fit
from uqflax.report import page

MCMC = uq.MCMC(chains=3, draws=8, warmup=8, thin=1, step_size=0.02)
SHORT = {"training": SETTINGS["training"].replace(steps=60)}


class Signal(uq.Listener):
    """Sends this process a signal at a step of a stage."""

    def __init__(self, number, stage, step):
        self.number, self.at = number, (stage, step)

    def block(self, block):
        if (block.stage, block.step) == self.at:
            signal.raise_signal(self.number)


def outcome(model):
    p = model.predict(curve(20, seed=1)[0])
    return np.stack([p.mean, p.std])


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
    else:
        keep("ensemble")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:  # JAX's own exit would wait for the dead host.
        sys.excepthook(*sys.exc_info())
        os._exit(1)
