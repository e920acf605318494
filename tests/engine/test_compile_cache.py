import os
import subprocess
import sys

import jax
import pytest

from tests import small
from uqflax import use_compile_cache
from uqflax.engine import compile_cache

DIRECTORY, LEAST = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
DEFAULTS = {
    DIRECTORY: None,
    LEAST: 1.0,
    "jax_enable_compilation_cache": True,
    "jax_compilation_cache_max_size": -1,
}
COUNTED_RUN = """
import atexit, jax, uqflax.cli.main, uqflax.engine.checkpoints, uqflax.report.page
uqflax.report.page.render = lambda report: ""
# A checkpoint has a program of its own, and a slow machine would write one.
uqflax.engine.checkpoints.QUICK_START = float("inf")
jax.config.update("jax_disable_most_optimizations", True)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
atexit.register(lambda: print(*map(events.count, ("compile_requests_use_cache", "cache_hits"))))
uqflax.cli.main.run()
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The cache of a new user, whose JAX has its default settings."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = {name: jax.config.values[name] for name in DEFAULTS}
    for name, value in DEFAULTS.items():
        monkeypatch.delenv(name.upper(), raising=False)
        jax.config.update(name, value)
    yield tmp_path / "cache" / "uqflax"
    for name, value in before.items():
        jax.config.update(name, value)


def chosen():
    jax.config.update(DIRECTORY, None)
    use_compile_cache()
    return jax.config.values[DIRECTORY]


def test_a_second_run_compiles_nothing_and_gives_the_same_numbers(root, tmp_path):
    small.table().to_csv(tmp_path / "runs.csv", index=False)

    def run(workdir):
        flags = f"--data={tmp_path / 'runs.csv'}", "--target=energy", f"--workdir={workdir}"
        command = [sys.executable, "-c", COUNTED_RUN, "fit", *flags, *small.FLAGS]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return *map(int, done.stdout.split()[-2:]), (workdir / "metrics.json").read_text()

    programs, found, metrics = run(tmp_path / "first")
    assert programs > found == 0
    assert run(tmp_path / "second") == (programs, programs, metrics)
    assert root.stat().st_mode & 0o777 == 0o700


def test_each_kind_of_processor_has_its_own_folder(root, tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "CPU_INFO", info := tmp_path / "cpuinfo")

    def folder(flags, clock):
        info.write_text(f"model name\t: A\ncpu MHz\t\t: {clock}\nflags\t\t: {flags}\n")
        return chosen()

    assert folder("avx2", 2000) == folder("avx2", 3000) != folder("avx2 avx512f", 2000)


def test_the_oldest_entries_go_whichever_processor_made_them(root):
    root.mkdir(0o700, parents=True)
    for age in range(5):
        (folder := root / f"programs-{age % 2}").mkdir(exist_ok=True)
        (folder / str(age)).write_bytes(bytes(100))
        os.utime(folder / str(age), (1000 - age,) * 2)
    jax.config.update("jax_compilation_cache_max_size", 350)
    use_compile_cache()
    assert {file.name for file in root.glob("*/*")} == {"0", "1", "2"}


def test_a_directory_that_is_not_private_is_not_used(root, monkeypatch):
    assert chosen()
    root.chmod(0o777)
    assert not chosen()
    root.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: root.stat().st_uid + 1)
    assert not chosen()


def test_a_home_that_cannot_be_written_to_means_no_cache(root):
    root.parent.touch()
    assert not chosen()


@pytest.mark.parametrize("own", [{DIRECTORY: "mine"}, {"jax_enable_compilation_cache": False}])
def test_the_settings_of_jax_stand(root, own):
    jax.config.update(*next(iter(own.items())))
    use_compile_cache()
    compile_cache.leave_compile_cache()
    assert (DEFAULTS | own).items() <= jax.config.values.items()
    assert not root.exists()


def test_several_hosts_use_no_cache(root, monkeypatch):
    assert chosen()
    compile_cache.leave_compile_cache()
    assert not jax.config.values[DIRECTORY]
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert not chosen()
