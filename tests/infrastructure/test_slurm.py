"""scripts/slurm.sbatch on two nodes of a real Slurm."""

import shlex
from pathlib import Path

import pytest

from tests.infrastructure.commands import (
    INTERRUPTED,
    OWN_FLAGS,
    check_as_if_uninterrupted,
    line,
    write_data,
)

SCRIPT = Path(__file__).parents[2] / "scripts/slurm.sbatch"
# In place of uqflax: the first attempt waits for SIGTERM and takes $1 seconds to save.
STUB = """
echo "attempt ${SLURM_RESTART_COUNT:-0} with GPUs $JAX_LOCAL_DEVICE_IDS"
[[ $SLURM_RESTART_COUNT ]] && exit
trap 'trap "" TERM; sleep "$1"; exit 143' TERM
touch "waiting-$SLURM_PROCID"
sleep 900 & wait
"""


class Job:
    def __init__(self, slurm, program, options, arguments=("1",)):
        self.slurm, file = slurm, slurm.root / "program"
        file.write_text(f"#!/usr/bin/env bash\n{program}\n")
        file.chmod(0o755)
        slurm.env |= {"UQFLAX": str(file), "PLACE": str(slurm.root)}
        self.id = slurm.output("sbatch", "--parsable", "--nodes=2", *options, SCRIPT, *arguments)
        slurm.wait_for(lambda: len([*slurm.root.glob("waiting-*")]) == 2 or self.has_ended())

    def has_ended(self):
        return self.id not in self.slurm.output("squeue", "--noheader", "--format=%i").split()

    def preempt(self):
        self.slurm.output("sbatch", "--nodes=2", "--exclusive", "--partition=urgent", "--wrap=:")

    def end(self):
        """Its last state and its number of restarts, and its output."""
        self.slurm.wait_for(self.has_ended)
        which = f"--jobs={self.id}", "--states=all", "--Format=State,RestartCnt"
        state = " ".join(self.slurm.output("squeue", "--noheader", *which).split())
        return state, (self.slurm.root / f"slurm-{self.id}.out").read_text()


@pytest.mark.parametrize(
    ("partition", "gpus", "seconds"),
    [
        ("requeue", "--gres=gpu:2", "1"),
        ("requeue-with-grace", "--gpus-per-node=2", "1"),
        ("cancel", "--gpus-per-node=2", "900"),  # It is killed before it has saved.
        ("cancel-with-grace", "--gres=gpu:2", "1"),
    ],
)
def test_a_preempted_job_runs_again(slurm, partition, gpus, seconds):
    job = Job(slurm, STUB, [f"--partition={partition}", gpus], [seconds])
    job.preempt()
    state, output = job.end()
    assert state == "COMPLETED 1" and output.count("attempt 1 with GPUs 0,1") == 2, output


def test_a_job_near_its_time_limit_runs_again(slurm):
    state, output = Job(slurm, STUB, ["--gres=gpu:1", "--time=2"]).end()
    assert state == "COMPLETED 1" and "requeue 1 of 10" in output, output


def test_a_cancelled_job_does_not(slurm):
    job = Job(slurm, STUB, ["--gres=gpu:1"])
    slurm.output("scancel", job.id)
    assert job.end()[0] == "CANCELLED 0"


@pytest.mark.parametrize("command", OWN_FLAGS)
def test_a_preempted_command_resumes_on_two_nodes(slurm, command):
    write_data(slurm.root)
    arguments = [*line(command, slurm.root), "--wandb_project=tests"]
    job = Job(slurm, f'exec {shlex.join(INTERRUPTED)} "$@"', ["--gres=gpu:1"], arguments)
    job.preempt()
    state, output = job.end()
    assert state == "COMPLETED 1" and "Stopped at a checkpoint" in output, output
    assert output.count("cpu on 2 hosts\n") >= output.count("Read 200 rows") == 2  # an attempt
    check_as_if_uninterrupted(command, slurm.root, repeats=1)
    ids = [run.name.split("-")[3] for run in slurm.root.glob("out/wandb/offline-run-*")]
    assert len(set(ids)) == {"fit": 1, "sweep": 4, "compare": 5}[command]
