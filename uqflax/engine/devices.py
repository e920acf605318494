# SHIM FILE
# ruff: noqa
from uqflax.engine.hosts import is_first_host, join_hosts, write_once, max_over_hosts as greatest
from uqflax.engine.mesh import AXIS, compiler_options, on_cpu, share, use_all_cores, aligned_empty
