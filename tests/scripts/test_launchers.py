"""The launchers, run against fakes on a PATH that holds no real gcloud or Slurm program."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SCRIPTS = HERE.parents[1] / "scripts"
TOOLS = "bash cat cp dirname env flock git gzip mkdir mktemp paste rm sed seq sleep sort tail tar"
KEY = "not-a-real-key-0123456789"
NOW = "2027-01-01T12:00:00"
FIT = ["fit", "--workdir=gs://bucket/run"]
AWKWARD = ["--data=my runs.csv", 'it\'s "so"', "$HOME `id` $(id); *", "", "a\nb\\", "~", "σ"]

# Each worker records what it was given, then does what the test wrote in `job`.
UQFLAX = """
printf '%s\\0' "$@" >"$FAKE/arguments$WORKER"
printf %s "$WANDB_API_KEY" >"$FAKE/key$WORKER"
echo >>"$FAKE/starts$WORKER"
echo "training on $WORKER"
. "$FAKE/job"
"""
PYTHON = """
echo "$*" >>"$HOME/installed"
if [[ $3 == sync ]]; then mkdir -p .venv/bin; cp "$FAKE"/bin/{uqflax,python} .venv/bin; fi
"""
SUSPEND = 'printf "%s\\n" SUSPEND{ING,ING,ING,ING,ING,ING,ED} >"$FAKE/states"'
PREEMPT = f"[[ $WORKER == 0 ]] || {SUSPEND}; exit 143"


class Site:
    """A small checkout and the fake cloud and cluster that it launches on."""

    def __init__(self, root, enter=()):
        """`enter` goes before each command."""
        self.enter = enter
        self.root, self.checkout, self.bin = root, root / "my checkout", root / "bin"
        self.bin.mkdir()
        for tool in [*TOOLS.split(), "true"]:
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.fake("gcloud", (HERE / "fake_gcloud.sh").read_text())
        self.fake("uqflax", UQFLAX)
        self.fake("python3", PYTHON)
        self.fake("python", "echo 0.1.2")
        self.fake("srun", 'echo "$*" >>"$FAKE/calls"; while [[ $1 == --* ]]; do shift; done; "$@"')
        self.fake("squeue", 'echo "${JOB:-RUNNING ${SLURM_RESTART_COUNT:-0} N/A}"')
        self.fake("ssh-add", "[[ ! $EMPTY_AGENT ]]")
        self.fake("scontrol", 'echo "$*" >>"$FAKE/scontrol"')
        self.job("exit 0")
        self.env = {
            "PATH": str(self.bin),
            "HOME": str(root),
            "FAKE": str(root),
            "WANDB_API_KEY": KEY,
            "TPU_NAME": "uq",
            "TPU_ZONE": "nowhere",
            "TPU_TYPE": "v5litepod-16",
            "TPU_SPOT": "1",
            "TPU_POLL_SECONDS": "0.01",
            "UQFLAX": "uqflax",
            "SLURM_JOB_ID": "7",
            "SLURM_GPUS_ON_NODE": "4",
        }
        (self.checkout / "scripts").mkdir(parents=True)
        for script in ("tpu.sh", "slurm.sbatch"):
            shutil.copy(SCRIPTS / script, self.checkout / "scripts")
        assert self.call("git", "init").returncode == 0

    def fake(self, name, body):
        (self.bin / name).write_text(f"#!{self.bin}/bash\n{body}\n")
        (self.bin / name).chmod(0o755)

    def job(self, body):
        (self.root / "job").write_text(body)

    def read(self, name):
        path = self.root / name
        return path.read_text() if path.exists() else ""

    def call(self, *command, **settings):
        env = self.env | settings
        for program in ("gcloud", "srun", "squeue", "scontrol", "ssh-add"):
            found = Path(shutil.which(program, path=env["PATH"]))
            assert found.resolve().parent == self.bin.resolve(), f"{found} is not the fake"
        return subprocess.run(
            [*self.enter, *command],
            cwd=self.checkout,
            env=env,
            capture_output=True,
            text=True,
            timeout=900,
        )

    def tpu(self, *arguments, **settings):
        return self.call("scripts/tpu.sh", *arguments, **settings)

    def slurm(self, *arguments, **settings):
        return self.call("scripts/slurm.sbatch", *arguments, **settings)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def pod(site):
    for action in ("create", "install"):
        result = site.tpu(action)
        assert result.returncode == 0, result.stderr
    return site


def test_scripts_are_clean_under_shellcheck():
    files = [SCRIPTS / "tpu.sh", SCRIPTS / "slurm.sbatch", HERE / "fake_gcloud.sh"]
    shellcheck = Path(sys.executable).with_name("shellcheck")
    result = subprocess.run([shellcheck, *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("spot", ["0", "1"])
def test_create_waits_for_the_slice_and_delete_removes_it(site, spot):
    assert site.tpu("create", TPU_SPOT=spot).stderr.endswith("uq is ACTIVE\n")
    assert "--runtime-version=v2-alpha-tpuv5-lite" in site.read("calls")
    assert ("--spot" in site.read("calls")) == (spot == "1")
    assert site.tpu("delete").returncode == 0
    assert not (site.root / "workers").exists()


def test_create_fails_when_the_request_does(site):
    (site.root / "no-capacity").touch()
    assert site.tpu("create").returncode == 1


def test_install_copies_the_working_tree_and_adds_libtpu(pod):
    for name in (".gitignore", "new table.csv", "ignored", "deleted"):
        (pod.checkout / name).write_text("ignored")
    pod.call("git", "add", "deleted")
    (pod.checkout / "deleted").unlink()
    assert pod.tpu("install").returncode == 0
    for worker in "01":
        assert pod.read(f"workers/{worker}/uqflax/new table.csv")
        assert not pod.read(f"workers/{worker}/uqflax/ignored")
        assert "jax[tpu]==0.1.2" in pod.read(f"workers/{worker}/installed")


def test_arguments_and_key_reach_every_worker_and_the_key_is_never_shown(pod):
    result = pod.call("bash", "-x", "scripts/tpu.sh", "run", *FIT, *AWKWARD)
    assert result.returncode == 0, result.stderr
    assert KEY not in result.stdout + result.stderr + pod.read("calls")
    for worker in "01":
        assert pod.read(f"arguments{worker}").split("\0")[:-1] == [*FIT, *AWKWARD, "--distributed"]
        assert pod.read(f"key{worker}") == KEY
        assert (pod.root / f"workers/{worker}/.wandb_key").stat().st_mode & 0o077 == 0
        assert pod.read(f"workers/{worker}/uqflax/job.log") == f"training on {worker}\n"


def test_a_tpu_that_does_not_start_is_an_error_and_no_slow_run(pod):
    pod.job('echo "$JAX_PLATFORMS"')
    pod.tpu("run", *FIT)
    assert pod.read("workers/1/uqflax/job.log").endswith("\ntpu,cpu\n")


def test_logs_show_every_worker_or_the_chosen_one(pod):
    pod.tpu("run", *FIT)
    (pod.bin / "tail").unlink()
    pod.fake("tail", 'cat "${@: -1}"')  # Following would wait on the clock.
    assert pod.tpu("logs").stdout == "training on 0\ntraining on 1\n"
    assert pod.tpu("logs", "1").stdout == "training on 1\n"


@pytest.mark.parametrize("status", [1, 2, 3, 143])
def test_a_failure_on_a_healthy_slice_is_not_relaunched(pod, status):
    pod.job(f"exit $((WORKER * {status}))")
    assert pod.tpu("run", *FIT).returncode == status
    assert pod.read("starts0") == "\n"


@pytest.mark.parametrize("obstacle", ["none", "no-quota", "no-capacity"])
def test_a_preempted_job_is_relaunched_with_the_code_it_started_with(pod, obstacle):
    (pod.root / obstacle).touch()
    edit = '"$FAKE/my checkout/edit"'
    pod.job(f"[[ $WORKER == 0 || -e {edit} ]] && exit; echo >{edit}; {PREEMPT}")
    result = pod.tpu("run", *FIT)
    assert result.returncode == 0 and "Cannot delete" not in result.stderr
    assert result.stderr.count("preempted") == (1 if obstacle == "none" else 2)
    assert pod.read("starts1") == "\n" * 2
    assert pod.read("key1") == KEY
    assert not pod.read("workers/1/uqflax/edit")


def test_relaunches_are_bounded(pod):
    pod.job(PREEMPT)
    assert pod.tpu("run", *FIT, TPU_RELAUNCHES="2").returncode == 143
    assert pod.read("starts1") == "\n" * 3


def test_a_slice_that_its_owner_took_down_stays_down(pod):
    pod.job(PREEMPT)
    assert pod.tpu("run", *FIT, INITIATOR="USER").returncode != 0
    assert pod.read("calls").count("queued-resources create") == 1


def test_a_dropped_connection_does_not_end_the_run(pod):
    (pod.root / "drop").touch()
    assert pod.tpu("run", *FIT).returncode == 0
    assert not (pod.root / "drop").exists()
    assert pod.read("starts0") == "\n"


def test_a_job_outlives_the_launcher_is_never_started_twice_and_can_be_stopped(pod):
    pod.job(f"exec {shutil.which('sleep')} 20")
    (pod.bin / "sleep").unlink()
    pod.fake("sleep", 'kill "$PPID"')  # The launcher dies as soon as it waits.
    for _ in range(2):
        assert "started" in pod.tpu("run", *FIT).stderr
    other = pod.tpu("run", *FIT, "--seed=2")
    assert other.returncode == 2 and "another job" in other.stderr
    assert pod.tpu("stop").returncode == 0
    for worker in "01":
        pod.call("flock", pod.root / f"workers/{worker}/uqflax/job.lock", "true")
        assert pod.read(f"workers/{worker}/uqflax/job.status") == "143\n"
        assert pod.read(f"starts{worker}") == "\n"


def test_dry_runs_call_nothing_and_show_no_key(site):
    for action in (["create"], ["install"], ["run", *FIT], ["logs"], ["stop"], ["delete"]):
        result = site.tpu("--dry-run", *action)
        assert result.returncode == 0 and result.stderr.startswith("gcloud compute tpus")
        assert KEY not in result.stdout + result.stderr
    result = site.slurm("--dry-run", *FIT)
    assert result.stdout.startswith("srun") and KEY not in result.stdout + result.stderr
    assert not site.read("calls")


@pytest.mark.parametrize(
    ("arguments", "settings", "advice"),
    [
        (["launch"], {}, "usage"),
        (["create"], {"TPU_ZONE": ""}, "TPU_ZONE"),
        (["create"], {"TPU_TYPE": "v9-8"}, "TPU_RUNTIME"),
        (["run", *FIT], {"TPU_TYPE": ""}, "TPU_TYPE"),
        (["run", "fit", "--workdir=out"], {}, "gs://"),
        (["create"], {"EMPTY_AGENT": "1"}, "ssh-add"),
        (["run", *FIT], {"EMPTY_AGENT": "1"}, "ssh-add"),
    ],
)
def test_bad_input_is_refused_before_any_call(site, arguments, settings, advice):
    result = site.tpu(*arguments, **settings)
    assert result.returncode == 2 and advice in result.stderr
    assert not site.read("calls")


def test_slurm_passes_arguments_the_key_and_all_gpus(site):
    site.job('echo "$JAX_LOCAL_DEVICE_IDS"')
    result = site.slurm(*FIT, *AWKWARD)
    assert result.returncode == 0 and result.stdout.endswith("\n0,1,2,3\n")
    assert site.read("arguments").split("\0")[:-1] == [*FIT, *AWKWARD, "--distributed"]
    assert site.read("key") == KEY
    assert KEY not in result.stdout + result.stderr + site.read("calls")


@pytest.mark.parametrize(
    ("status", "settings", "requeued"),
    [
        (143, {}, True),
        (143, {"SLURM_RESTART_COUNT": "9"}, True),
        (143, {"SLURM_RESTART_COUNT": "10"}, False),
        (143, {"JOB": "COMPLETING 0 N/A"}, False),  # cancelled
        (143, {"JOB": f"COMPLETING 1 {NOW}"}, False),  # requeued by Slurm
        (143, {"JOB": f"COMPLETING 0 {NOW}"}, True),  # PreemptMode=CANCEL
        (1, {"JOB": f"RUNNING 0 {NOW}"}, True),  # One host went first, and the others failed.
        (0, {"JOB": f"RUNNING 0 {NOW}"}, False),
        *[(status, {}, False) for status in range(4)],
    ],
)
def test_slurm_requeues_only_an_interrupted_job(site, status, settings, requeued):
    site.job(f"exit {status}")
    assert site.slurm(*FIT, **settings).returncode == status
    assert site.read("scontrol") == ("requeue 7\n" if requeued else "")


def test_slurm_runs_on_cpus_only_when_asked(site):
    refused = site.slurm(*FIT, SLURM_GPUS_ON_NODE="")
    assert refused.returncode == 2 and "--gres=gpu:N" in refused.stderr
    assert site.slurm(*FIT, SLURM_GPUS_ON_NODE="", JAX_PLATFORMS="cpu").returncode == 0
    assert site.read("starts") == "\n"


def test_slurm_bounds_the_requeues_that_slurm_makes_itself(site):
    assert site.slurm(*FIT, SLURM_RESTART_COUNT="11").returncode == 143
    assert not site.read("calls")


def test_slurm_script_outlasts_sigterm_until_the_step_ends(site):
    site.fake("srun", 'kill "$PPID"; sleep 0.05; exit 143')
    assert site.slurm(*FIT).returncode == 143
    assert site.read("scontrol") == "requeue 7\n"
