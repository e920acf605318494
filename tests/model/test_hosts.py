"""Real processes on loopback, and other numbers of devices."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import uqflax as uq
from tests.model.host import MCMC, SHORT, SQUARE, Kernels, outcome
from tests.small import curve, fit

ROUNDING = {"rtol": 1e-4}


def run(*commands):
    """The exit status of each of these processes, which run side by side."""
    module, root = [sys.executable, "-m", "tests.model.host"], Path(__file__).parents[2]
    processes = [subprocess.Popen([*module, *map(str, each)], cwd=root) for each in commands]
    try:
        return [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_two_hosts(directory, job, devices=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return run(*[(directory, job, devices, port, process) for process in (0, 1)])


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """The directory of `fit_sharded`, what each of its hosts found, and the same fit on one."""
    directory = tmp_path_factory.mktemp("sharded")
    assert run_two_hosts(directory, "sharded") == [0, 0]
    found = [dict(np.load(directory / f"sharded-{process}.npz")) for process in (0, 1)]
    whole = outcome(fit(*curve(), **SQUARE, log=(log := Kernels(0, None, None))))
    return directory, found, {"outcome": whole, "seen": log.seen}


def test_two_hosts_stop_resume_and_end_with_the_chains_of_one(sharded):
    _, (first, second), whole = sharded
    assert first["status"] == second["status"] == 143
    np.testing.assert_array_equal(first["outcome"], second["outcome"])
    np.testing.assert_allclose(first["outcome"], whole["outcome"], rtol=1e-3)


def test_neither_host_holds_all_draws(sharded):
    kernel = 4 * 32 * 32
    for host in sharded[1]:
        for own, everything in host["held"]:  # as fitted, and as loaded
            assert everything - own == MCMC.chains * MCMC.draws * kernel / 2
        assert host["gathered"].max() <= MCMC.chains * kernel  # for the callback


def test_the_first_host_sees_whole_networks(sharded):
    _, (first, second), whole = sharded
    np.testing.assert_allclose(first["seen"], whole["seen"], atol=1e-4)
    assert not second["seen"].size


def test_one_host_loads_and_resumes_the_shards_of_two(sharded):
    directory, (first, _), _ = sharded
    resumed = fit(*curve(), **SQUARE, workdir=directory / "stopped")
    lines = [json.loads(line) for line in (directory / "stopped/log.jsonl").open()]
    assert [line["step"] for line in lines if line["stage"]] == list(range(1, 29))
    for model in (resumed, uq.load(directory / "sharded")):
        np.testing.assert_allclose(outcome(model), first["outcome"], rtol=1e-3)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Two hosts fit, are stopped, resume, lose one of them to kill -9, and resume again."""
    directory = tmp_path_factory.mktemp("hosts")
    killed, survivor = run_two_hosts(directory, "first")
    assert killed == -signal.SIGKILL and survivor != 0
    shutil.copytree(directory / "mcmc", directory / "killed")
    assert run_two_hosts(directory, "again") == [0, 0]
    return directory


@pytest.fixture(scope="module")
def alone():
    return outcome(fit(*curve(), **SHORT))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ensemble", "streamed"])
def test_both_hosts_get_the_result_of_one(hosts, alone, name):
    first, second = (np.load(hosts / f"first-{name}-{process}.npy") for process in (0, 1))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, alone, **ROUNDING)


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both(hosts):
    assert [file.read_text() for file in hosts.glob("stopped-*")] == ["143", "143"]


@pytest.mark.slow
def test_killed_chains_resume_to_the_same_bits(hosts):
    assert list((hosts / "killed/checkpoints/progress").glob("run-1-*/[0-9]"))
    whole = np.load(hosts / "first-mcmc-0.npy")
    np.testing.assert_array_equal(np.load(hosts / "again-mcmc-1.npy"), whole)
    np.testing.assert_allclose(outcome(uq.load(hosts / "mcmc")), whole, **ROUNDING)


@pytest.mark.slow
def test_one_host_writes_the_log_and_only_the_last_steps_are_done_twice(hosts):
    lines = map(json.loads, (hosts / "mcmc/log.jsonl").read_text().splitlines())
    steps = [line["total_step"] for line in lines]
    assert sorted(set(steps)) == [20, 40, *range(60, steps[-1] + 1)]
    assert len(steps) - len(set(steps)) <= 2  # The kill may cost the checkpoint being written.
    assert not (hosts / "mcmc/unfinished.json").exists()


@pytest.mark.slow
def test_one_host_resumes_the_chains_of_two(hosts):
    resumed = fit(*curve(), **SHORT, method=MCMC, workdir=hosts / "killed")
    np.testing.assert_allclose(outcome(resumed), np.load(hosts / "first-mcmc-0.npy"), rtol=1e-3)


@pytest.mark.slow
def test_eight_devices_agree(tmp_path, alone):
    assert run((tmp_path, "alone", 8)) == [0]
    np.testing.assert_allclose(np.load(tmp_path / "alone-ensemble-0.npy"), alone, **ROUNDING)


@pytest.mark.parametrize("given", [("127.0.0.1:1", None, 0), ("127.0.0.1:1", 2, 2), (None, 2, 0)])
def test_half_an_address_is_refused(monkeypatch, given):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", pytest.fail)
    with pytest.raises(uq.InputError, match="host:port"):
        uq.join_hosts(*given)
