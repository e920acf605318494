"""JAX's persistent cache of compiled programs, in a private directory of bounded size."""

import contextlib
import hashlib
import os
import platform
import stat
import warnings
from pathlib import Path

import jax

MAX_BYTES = 100 * 10**6  # about 300 fits of different shapes
CPU_INFO = Path("/proc/cpuinfo")
CPU_FIELDS = ("model name", "flags", "CPU part", "Features")  # x86, then Arm


def use_compile_cache() -> None:
    """Keep compiled programs in `~/.cache/uqflax`, so that the next process need not compile them.

    It does nothing if JAX's cache is already set up or turned off, if that directory cannot be
    written to or is not private, or on several hosts.
    """
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    if jax.distributed.is_initialized() or not (root := _private_directory()):
        return
    # JAX's own eviction locks the cache and reads all of it for each entry that it adds.
    limit = settings["jax_compilation_cache_max_size"]
    _trim(root, MAX_BYTES if limit < 0 else limit)
    jax.config.update("jax_compilation_cache_max_size", -1 if limit else 0)
    jax.config.update("jax_compilation_cache_dir", str(root / _processor()))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or a half-written entry costs only a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def leave_compile_cache() -> None:
    """Hosts tune GPU programs together, so one that skipped a compilation could stall the rest."""
    if Path(jax.config.values["jax_compilation_cache_dir"] or "").name == _processor():
        jax.config.update("jax_compilation_cache_dir", None)


def _private_directory() -> Path | None:
    """Entries are machine code, so nobody else may have been able to write them."""
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "uqflax")
        root.mkdir(0o700, parents=True, exist_ok=True)
        found = root.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return None
    is_private = os.name == "posix" and found.st_uid == os.getuid() and not found.st_mode & 0o077
    return root if is_private and os.access(root, os.W_OK) else None


def _processor() -> str:
    """Machines that share a home may differ in their instructions, so each kind has a folder."""
    lines = CPU_INFO.read_text().splitlines() if CPU_INFO.exists() else []
    kind = sorted({line for line in lines if line.startswith(CPU_FIELDS)}) or platform.node()
    return f"programs-{hashlib.sha256(str(kind).encode()).hexdigest()[:16]}"


def _trim(root: Path, limit: int) -> None:
    """Remove the oldest entries, until the rest take no more than `limit` bytes."""
    with contextlib.suppress(OSError):  # Another process is doing the same.
        found = {path: path.stat() for path in root.glob("programs-*/**/*")}
        for file in sorted(found, key=lambda path: -found[path].st_mtime):
            if stat.S_ISREG(found[file].st_mode) and (limit := limit - found[file].st_size) < 0:
                file.unlink()
