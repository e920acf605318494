#!/usr/bin/env bash
# Run uqflax on GPU nodes under Slurm. docs/scaling.md is the manual.
#
#   sbatch --nodes=2 --gpus-per-node=8 scripts/slurm.sbatch fit --config=... --workdir=/shared/run
#   scripts/slurm.sbatch --dry-run fit --config=... --workdir=/shared/run
#
#SBATCH --job-name=uqflax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

say() { echo "slurm.sbatch: $*" >&2; }

dry=false restarts=${SLURM_RESTART_COUNT:-0} limit=${UQFLAX_REQUEUES:-10}
if [[ ${1:-} == --dry-run ]]; then dry=true; shift; fi
(($#)) || { say "usage: sbatch [OPTIONS] scripts/slurm.sbatch fit ARGS..."; exit 2; }

# The first process to exit must not get the others killed while they save.
step=(srun --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-8}"
  "${UQFLAX:-.venv/bin/uqflax}" "$@" --distributed)
if $dry; then printf '%q ' "${step[@]}"; echo; exit; fi

[[ -n ${SLURM_GPUS_ON_NODE:-} ]] || { say "no GPUs allocated: submit this with sbatch"; exit 2; }
((restarts <= limit)) || { say "giving up after $limit requeues"; exit 143; }

# Under Slurm, JAX gives each process one GPU unless told otherwise. Here one drives a whole node.
JAX_LOCAL_DEVICE_IDS=$(seq 0 $((SLURM_GPUS_ON_NODE - 1)) | paste -sd, -)
export JAX_LOCAL_DEVICE_IDS

trap : TERM # Stay until the checkpoint is written.
status=0
"${step[@]}" || status=$?

# A job that was cancelled, or that Slurm has requeued itself, is no longer RUNNING.
if ((status == 143)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  ((restarts < limit)) || { say "giving up after $limit requeues"; exit 143; }
  say "interrupted; requeue $((restarts + 1)) of $limit"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
