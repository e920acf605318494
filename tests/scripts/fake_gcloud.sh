#!/usr/bin/env bash
# A two-worker slice under $FAKE. Each worker is a home directory, and commands really run there.
# $FAKE/states has the request's state and then those to come, and each `describe` moves it on. A job
# stands for a preemption by writing SUSPENDING and SUSPENDED there. The states and their order are
# those of Google's QueuedResourceState.
set -eu
printf '%s\n' "$*" >>"$FAKE/calls"
workers=0
for argument; do
  case $argument in
    --worker=all) workers="0 1" ;;
    --worker=*) workers=${argument#*=} ;;
    --command=*) command=${argument#*=} ;;
  esac
done

fail() { echo "ERROR: $*" >&2; exit 1; }
state=
[[ ! -e $FAKE/states ]] || read -r state <"$FAKE/states"
if [[ $4 != create ]]; then [[ $state ]] || fail NOT_FOUND; fi
if [[ $3 == tpu-vm ]]; then
  [[ $state == ACTIVE ]] || fail "This TPU has state $state"
  [[ $workers != "0 1" ]] || ssh-add -l || fail "SSH Key is not present in the SSH agent"
fi

case "$3 $4" in
  "queued-resources create")
    [[ ! $state ]] || fail ALREADY_EXISTS
    if rm "$FAKE/no-quota" 2>/dev/null; then fail RESOURCE_EXHAUSTED; fi
    if rm "$FAKE/no-capacity" 2>/dev/null; then last=FAILED; else last=ACTIVE; fi
    mkdir "$FAKE/workers" "$FAKE"/workers/{0,1}
    printf '%s\n' CREATING ACCEPTED WAITING_FOR_RESOURCES PROVISIONING "$last" >"$FAKE/states" ;;
  "queued-resources delete")
    [[ $state =~ ^(ACCEPTED|WAITING_FOR_RESOURCES|FAILED|SUSPENDED)$ ]] ||
      [[ $state == ACTIVE && $* == *--force* ]] || fail "Cannot delete when state is $state"
    for lock in "$FAKE"/workers/*/uqflax/job.lock; do [[ ! -e $lock ]] || flock "$lock" true; done
    rm -r "$FAKE/workers" "$FAKE/states" ;;
  "queued-resources describe")
    if [[ $* == *stateInitiator* ]]; then echo "${INITIATOR:-SERVICE}"; exit; fi
    echo "$state"
    if [[ $(sed 1d "$FAKE/states") ]]; then sed -i 1d "$FAKE/states"; fi ;;
  "tpu-vm scp")
    for worker in $workers; do cp "$5" "$FAKE/workers/$worker"; done ;;
  "tpu-vm ssh")
    if [[ $command == *running\;* ]] && rm "$FAKE/drop" 2>/dev/null; then exit 255; fi
    status=0
    for worker in $workers; do
      cd "$FAKE/workers/$worker"
      env -i HOME="$PWD" PATH="$PATH" FAKE="$FAKE" WORKER="$worker" bash -c "$command" || status=$?
    done
    exit "$status" ;;
  *) exit 64 ;;
esac
