"""A real Slurm and a bucket emulator, in namespaces whose only network is their own loopback.

They need root, so these tests run only with UQFLAX_TEST_SERVERS=1. docs/scaling.md has the rest.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EMULATOR = "127.0.0.1:9023"
# Without the second address, Slurm cannot resolve even the first.
LOOPBACK = "hostname localhost && ip link set lo up && ip addr add 127.0.0.2/8 dev lo"
SLURM_CONF = """
ClusterName=test
SlurmUser=root
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={0}/munge.socket,cred_expire=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=30
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeHostname=node1 NodeAddr=127.0.0.1 Port=6821 CPUs=8 Gres=gpu:2
NodeName=node2 NodeHostname=node2 NodeAddr=127.0.0.1 Port=6822 CPUs=8 Gres=gpu:2
PartitionName=DEFAULT Nodes=node[1-2] PriorityTier=1
PartitionName=requeue Default=YES
PartitionName=requeue-with-grace GraceTime=60
PartitionName=cancel PreemptMode=CANCEL
PartitionName=cancel-with-grace PreemptMode=CANCEL GraceTime=60
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""


class Machine:
    """Runs commands in the namespaces. When their first process ends, so do all the others."""

    def __init__(self, root):
        self.root = root
        kinds = "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"
        script = f"{LOOPBACK} && echo ready && cat"  # It lasts as long as its input is open.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen(["unshare", *kinds, "bash", "-c", script + "; :"], **pipes)
        assert self.holder.stdout.readline() == b"ready\n"
        spaces = f"/proc/{self.holder.pid}/ns"
        self.enter = [
            shutil.which("nsenter"),
            f"--pid={spaces}/pid_for_children",
            f"--mount={spaces}/mnt",
        ]
        self.enter += [f"--net={spaces}/net", f"--uts={spaces}/uts", "--wd=."]
        kept = ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
        self.env = {name: os.environ[name] for name in kept if name in os.environ} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(root),
            "PYTHONPATH": str(ROOT),
            "OPENBLAS_NUM_THREADS": "1",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
            "JAX_COORDINATOR_ADDRESS": "127.0.0.1:8476",
            "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:8476",
        }

    def start(self, *command):
        with (self.root / f"{Path(command[0]).name}.log").open("a") as log:
            line = [*self.enter, *command]
            return subprocess.Popen(line, cwd=self.root, env=self.env, stdout=log, stderr=log)

    def call(self, *command, **settings):
        line, env = [*self.enter, *command], self.env | settings
        return subprocess.run(
            line, cwd=self.root, env=env, capture_output=True, text=True, timeout=900
        )

    def output(self, *command):
        done = self.call(*command)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @staticmethod
    def wait_for(condition, seconds=900):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(1)


@pytest.fixture
def machine(tmp_path):
    if not os.getenv("UQFLAX_TEST_SERVERS"):
        pytest.skip("Set UQFLAX_TEST_SERVERS=1.")
    machine = Machine(tmp_path)
    yield machine
    machine.holder.communicate()


@pytest.fixture
def slurm(machine):
    """Two nodes, each with two files that stand in for GPUs."""
    (folder := machine.root / "slurm").mkdir()
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    machine.env["SLURM_CONF"] = str(folder / "slurm.conf")
    machine.output("mungekey", f"--keyfile={folder}/munge.key")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    machine.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    machine.wait_for((folder / "munge.socket").exists, 60)
    machine.start("slurmctld", "-D")
    for node in ("node1", "node2"):
        machine.start("slurmd", "-D", "-N", node)
    machine.wait_for(lambda: machine.call("sinfo", "-h", "--format=%t").stdout == "idle\n", 60)
    return machine


@pytest.fixture
def bucket(machine):
    """gs://bucket. Every address that a client could look up is the emulator's."""
    machine.start(sys.executable, "-m", "tests.infrastructure.emulator", EMULATOR)
    machine.env |= {f"GCE_METADATA_{name}": EMULATOR for name in ("HOST", "ROOT", "IP")} | {
        "STORAGE_EMULATOR_HOST": f"http://{EMULATOR}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{EMULATOR}",
        "FSSPEC_GCS_TOKEN": "anon",
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    machine.wait_for(lambda: machine.output("ss", "-Htln", f"src {EMULATOR}"), 60)
    return machine
