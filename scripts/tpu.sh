#!/usr/bin/env bash
# Run uqflax on a Cloud TPU VM or slice. docs/scaling.md is the manual.
#
#   export TPU_NAME=uq TPU_ZONE=us-west4-a TPU_TYPE=v5litepod-16 TPU_SPOT=1
#   scripts/tpu.sh [--dry-run] create | install | logs [WORKER] | stop | delete
#   scripts/tpu.sh [--dry-run] run fit | compare | sweep FLAGS... --workdir=gs://BUCKET/NAME
#
# shellcheck disable=SC2016  # What is in single quotes expands on the workers.
set -euo pipefail

say() { echo "tpu.sh: $*" >&2; }
refuse() { say "$*"; exit 2; }

# Every call to Google goes through here.
tpus() {
  local call=(gcloud compute tpus "$@" --zone="$TPU_ZONE" --quiet)
  if $dry; then echo "${call[*]}" >&2; else "${call[@]}" </dev/null; fi
}
on() { tpus tpu-vm ssh "$TPU_NAME" --worker="$1" --command="$2"; }
send() { tpus tpu-vm scp "$stage/$1" "$TPU_NAME:" --worker=all; }
describe() { tpus queued-resources describe "$TPU_NAME" --format="value(state.$1)"; }

# gcloud reaches several workers only through the agent, and would say so once the TPU is billed.
check_key() {
  local key=~/.ssh/google_compute_engine
  $dry || ssh-add -T "$key.pub" 2>/dev/null ||
    refuse "the ssh agent lacks gcloud's key: run 'ssh-add $key', after 'ssh-keygen -f $key' if it is new"
}

# Google refuses to delete a request that is between two states.
delete() {
  local state
  while ! $dry && state=$(describe state) && [[ $state =~ CREATING|PROVISIONING|SUSPENDING ]]; do
    say "$TPU_NAME is $state; waiting to delete it"
    sleep "$poll"
  done
  tpus queued-resources delete "$TPU_NAME" --force
}

choose_runtime() {
  [[ -n ${TPU_TYPE:-} ]] || refuse "set TPU_TYPE, for example to v5litepod-16"
  case $TPU_TYPE in
    v4-*) : "${TPU_RUNTIME:=tpu-ubuntu2204-base}" ;;
    v5litepod-*) : "${TPU_RUNTIME:=v2-alpha-tpuv5-lite}" ;;
    v5p-*) : "${TPU_RUNTIME:=v2-alpha-tpuv5}" ;;
    v6e-*) : "${TPU_RUNTIME:=v2-alpha-tpuv6e}" ;;
  esac
  [[ -n ${TPU_RUNTIME:-} ]] || refuse "no default runtime for $TPU_TYPE: set TPU_RUNTIME"
}

# Sets `denied` if Google turns the request down, as when a zone has no spot capacity.
create() {
  local state errors=0 flags=(--accelerator-type="$TPU_TYPE" --runtime-version="$TPU_RUNTIME")
  if [[ ${TPU_SPOT:-0} == 1 ]]; then flags+=(--spot); fi
  tpus queued-resources create "$TPU_NAME" --node-id="$TPU_NAME" "${flags[@]}" ||
    { denied=true; return 1; }
  until $dry; do
    if state=$(describe state); then errors=0; else ((++errors < patience)) || return 1; fi
    say "$TPU_NAME is ${state:-not answering}"
    case $state in
      ACTIVE) return 0 ;;
      FAILED) denied=true; return 1 ;;
      SUSPEND* | DELETING) return 1 ;;
    esac
    sleep "$poll"
  done
}

# The working tree, less what git ignores. Packed once, so that edits do not reach a relaunch.
pack() (
  cd "$(dirname "$0")/.."
  git ls-files -z --cached --others --exclude-standard |
    while IFS= read -rd '' file; do if [[ -e $file ]]; then printf '%s\0' "$file"; fi; done |
    tar -czf "$stage/uqflax.tgz" --null -T -
)

# The images' Python is too old, so uv brings its own. The lock file has no libtpu.
install() {
  send uqflax.tgz && on all 'set -e
    mkdir -p uqflax; tar -xzf uqflax.tgz -C uqflax; cd uqflax
    python3 -m pip install --quiet --user uv
    python3 -m uv sync --quiet --frozen --no-dev --python 3.12
    jax=$(.venv/bin/python -c "import jax; print(jax.__version__)")
    python3 -m uv pip install --quiet --python .venv "jax[tpu]==$jax"'
}

# The key travels as a private file, because other users can read command lines.
send_key() (
  set +x
  umask 077
  [[ -n ${WANDB_API_KEY:-} ]] || return 0
  printf %s "$WANDB_API_KEY" >"$stage/.wandb_key" && send .wandb_key
)

# The job is detached, so it outlives the connection. It holds a lock, so it never starts twice.
start() {
  local job
  printf -v job ' %q' .venv/bin/uqflax "$@" --distributed
  send_key && on all "set --$job"'
    cd uqflax || exit 2
    exec 9>job.lock
    if ! flock -n 9; then
      [ "$*" = "$(cat job.command)" ] && exit
      echo "another job is running: stop it first" >&2; exit 2
    fi
    export JAX_PLATFORMS=tpu,cpu # so that a TPU that does not start is an error
    rm -f job.status; echo "$*" >job.command
    if [ -f ~/.wandb_key ]; then export WANDB_API_KEY="$(cat ~/.wandb_key)"; fi
    (trap "" HUP; "$@" 9>&- & echo $! >job.pid; wait $!; echo $? >job.status) \
      </dev/null >>job.log 2>&1 &'
}

# Wait for all workers and return their highest status. One that rebooted counts as 1.
watch() {
  local report errors=0 probe='cd uqflax
    if flock -n job.lock true; then echo "status $(cat job.status || echo 1)"; else echo running; fi'
  say "started; 'scripts/tpu.sh logs' shows the output"
  while :; do
    if report=$(on all "$probe" 2>"$stage/errors") && [[ $report =~ status|running ]]; then
      errors=0
      [[ $report == *running* ]] ||
        return "$(sed -n 's/^status //p' <<<"$report" | sort -n | tail -n 1)"
    elif [[ $(describe state) == SUSPEND* ]] || ((++errors >= patience)); then
      cat "$stage/errors" >&2
      say "lost contact with the workers"
      return 1
    fi
    sleep "$poll"
  done
}

# Only Google's word counts as a preemption, and it can come some time after the job dies.
preempted() {
  local check
  for ((check = 0; check < patience; check++)); do
    if [[ $(describe state) == SUSPEND* ]]; then
      [[ $(describe stateInitiator) != USER ]]
      return
    fi
    sleep "$poll"
  done
  return 1
}

run() {
  local status=0 relaunches=0 limit=${TPU_RELAUNCHES:-10}
  [[ " $* " == *" --workdir"[=\ ]gs://* ]] || refuse "the workers need a shared --workdir=gs://..."
  check_key
  if $dry; then start "$@"; return; fi
  pack
  start "$@" && watch || status=$?
  # 0, 2 and 3 are uqflax's own answers, and a relaunch would only repeat them.
  while [[ $status != [023] && ${TPU_SPOT:-0} == 1 ]] && { $denied || preempted; }; do
    ((++relaunches <= limit)) || { say "preempted; giving up after $limit relaunches"; return 143; }
    say "preempted; relaunch $relaunches of $limit"
    if $denied; then for _ in $(seq "$patience"); do sleep "$poll"; done; fi
    status=0 denied=false
    delete || true # A request that was denied may not exist.
    create && install && start "$@" && watch || status=$?
  done
  say "ended with status $status; 'scripts/tpu.sh delete' releases the TPU"
  return "$status"
}

dry=false denied=false poll=${TPU_POLL_SECONDS:-30} patience=6
if [[ ${1:-} == --dry-run ]]; then dry=true; shift; fi
action=${1:-}
[[ $action =~ ^(create|install|run|logs|stop|delete)$ ]] ||
  refuse "usage: tpu.sh [--dry-run] create | install | run ARGS... | logs [WORKER] | stop | delete"
[[ -n ${TPU_NAME:-} && -n ${TPU_ZONE:-} ]] || refuse "set TPU_NAME and TPU_ZONE"
shift
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

case $action in
  create) choose_runtime; check_key; create ;;
  install) check_key; pack; install ;;
  run) if [[ ${TPU_SPOT:-0} == 1 ]]; then choose_runtime; fi; run "$@" ;;
  # Only JAX's process 0 prints, and that may be any worker.
  logs) on "${1:-all}" 'cd uqflax && tail -n 200 -f --pid="$(cat job.pid)" job.log' ;;
  stop) on all 'cd uqflax && { flock -n job.lock true || kill "$(cat job.pid)"; }' ;;
  delete) delete ;;
esac
