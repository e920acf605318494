#!/usr/bin/env bash
# Run uqflax on GPU nodes under Slurm. docs/scaling.md is the manual.
#
#   sbatch --nodes=2 --gpus-per-node=8 scripts/slurm.sbatch fit --config=... --workdir=/shared/run
#   scripts/slurm.sbatch --dry-run compare --config=... --workdir=/shared/study
#
# It asks for no GPUs itself, since Slurm refuses --gres beside --gpus-per-node.
#
#SBATCH --job-name=uqflax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

say() { echo "slurm.sbatch: $*" >&2; }

dry=false restarts=${SLURM_RESTART_COUNT:-0} limit=${UQFLAX_REQUEUES:-10}
if [[ ${1:-} == --dry-run ]]; then dry=true; shift; fi
(($#)) || { say "usage: sbatch [OPTIONS] scripts/slurm.sbatch fit | compare | sweep FLAGS..."; exit 2; }

# The first process to exit must not get the others killed while they save.
step=(srun --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-8}"
  "${UQFLAX:-.venv/bin/uqflax}" "$@" --distributed)
if $dry; then printf '%q ' "${step[@]}"; echo; exit; fi

[[ -n ${SLURM_JOB_ID:-} ]] || { say "submit this with sbatch"; exit 2; }
((restarts <= limit)) || { say "giving up after $limit requeues"; exit 143; }

if [[ -n ${SLURM_GPUS_ON_NODE:-} ]]; then
  # Under Slurm, JAX gives each process one GPU unless told otherwise. Here one drives a whole node.
  JAX_LOCAL_DEVICE_IDS=$(seq 0 $((SLURM_GPUS_ON_NODE - 1)) | paste -sd, -)
  export JAX_LOCAL_DEVICE_IDS
elif [[ ${JAX_PLATFORMS:-} != cpu ]]; then
  say "no GPUs allocated: give sbatch --gpus-per-node=N or --gres=gpu:N, or set JAX_PLATFORMS=cpu"
  exit 2
fi

# For a job that was preempted, or warned of its time limit. After scancel it is neither.
requeue() {
  local job state count preempted
  job=$(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=State,RestartCnt,PreemptTime) || return 0
  read -r state count preempted <<<"$job"
  ((count == restarts)) || return 0 # It is back in the queue already.
  [[ $preempted == *[0-9]* || ($state == RUNNING && $status == 143) ]] || return 0
  ((restarts < limit)) || { say "giving up after $limit requeues"; return 0; }
  say "interrupted; requeue $((restarts + 1)) of $limit"
  scontrol requeue "$SLURM_JOB_ID" || true
}

# Under PreemptMode=CANCEL, the script may be killed before the checkpoint is written.
status=0
trap requeue TERM
"${step[@]}" &
until wait $! || ! kill -0 $! 2>/dev/null; do :; done # A signal ends `wait`, but not the step.
trap '' TERM
wait $! || { status=$?; requeue; }
exit "$status"
