#!/usr/bin/env bash
# Runs jobs on a mock bucket that two hosts have mounted, and compares what they leave with what
# they leave on a disk. It lives in namespaces of its own, so no mount or process outlives it.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ "${1:-}" != --inside ]; then
    packages=(mpirun:openmpi-bin ip:iproute2)
    pkg-config --exists fuse3 || packages+=(:libfuse3-dev)
    scripts/setup.sh "${packages[@]}"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    "${CC:-cc}" -D_GNU_SOURCE -O1 tests/services/bucket_mount.c -lfuse3 -o "$work/bucket_mount"
    timeout 300 unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
        tests/services/bucket.sh --inside "$work"
    exit
fi

moxie=$PWD/build/moxie
seq 1 9000 | awk '{ printf "{\"text\": \"%d is followed by %d.\"}\n", $1, $1 + 1 }' >"$2/text.jsonl"
cd "$2"
export TMPDIR=$PWD XDG_CACHE_HOME=$PWD/caches OMP_NUM_THREADS=1
ip link set lo up

fail() {
    echo "bucket: $1" >&2
    tail -n 12 ./*.log >&2
    exit 1
}

await() { # what, command
    local deadline=$((SECONDS + 60)) what=$1
    shift
    until "$@"; do
        [ $SECONDS -lt $deadline ] || fail "$what"
        sleep 0.05
    done
}

# The hosts remember for a second that a name exists, or does not. The third has no renames.
mkdir bucket faults
for host in one two s3; do
    mkdir $host
    options=(--cache 1 --faults faults --log forbidden.log --journal "$host.journal")
    [ $host != s3 ] || options+=(--no-rename)
    ./bucket_mount bucket $host "${options[@]}" &
    await "cannot mount the mock; it needs /dev/fuse" mountpoint -q $host
done

# Its shards have tensors of two widths, in turn.
model=(model.hidden_size=32 model.intermediate_size=40 model.moe_intermediate_size=12 model.q_lora_rank=16
    model.kv_lora_rank=12 model.num_attention_heads=2 model.index_topk=10)
settings=(data.path=text.jsonl train.seq_len=16 train.global_batch=4 train.threads=1 eval.sequences=4
    optimizer.state=bf16 lease.seconds=2 checkpoint.every=10)
train=("$moxie" train "${model[@]}" "${settings[@]}" train.steps=1e6)

expect() { # status, text, command
    local status=0 wanted=$1 text=$2
    shift 2
    "$@" >last.log 2>&1 || status=$?
    if [ $status -ne "$wanted" ] || ! grep -q -- "$text" last.log; then
        fail "expected status $wanted and '$text', but got status $status from: $*"
    fi
}
# shellcheck disable=SC2012 # the names are Moxie's own
newest() { ls bucket/"$1"/checkpoints/step-????????????/manifest.json 2>/dev/null | tail -n 1 | sed 's/.*step-0*//; s,/.*,,'; }
has_saved() { [ "$(newest "$1" || true)" -ge "$2" ] 2>/dev/null; }
step_folder() { printf '%s/checkpoints/step-%012d' "$1" "$2"; }
same() { cmp "$1" "$2" || fail "$1 and $2 differ"; }
losses() { "$moxie" metrics "$1" | sed 's/.*"step": \([0-9]*\),.* "loss": \([^,]*\),.*/\1 \2/'; }
is_stopped() { ! grep -q '^State:.[^T]' /proc/"$1"/task/*/status; }

# Training for a fixed number of steps would race with the other job, so this one goes slowly.
start_slowly() { # log, settings
    local log=$1
    shift
    "${train[@]}" "$@" >"$log" 2>&1 &
    job=$!
    while kill -STOP $job 2>/dev/null; do
        sleep 0.15
        kill -CONT $job 2>/dev/null
        sleep 0.03
    done &
    brake=$!
}
release_brake() {
    kill $brake
    wait $brake || true
    kill -CONT $job
}

echo "The mock refuses what a bucket cannot do:"
mkdir one/trial
echo first >one/trial/file
for forbidden in 'echo more >>one/trial/file' 'truncate -s 1 one/trial/file' 'ln one/trial/file one/trial/link' \
    'mv -T one/trial one/moved' 'dd if=/dev/zero of=one/trial/holes bs=1 seek=9 count=1 conv=notrunc'; do
    before=$(wc -l <forbidden.log)
    if sh -c "$forbidden" 2>/dev/null || [ "$(wc -l <forbidden.log)" -eq "$before" ]; then fail "it allowed: $forbidden"; fi
done
flock one/trial/file flock -n two/trial/file true || fail "a lock reached the other host"
: >forbidden.log

echo "A second job is refused while the first lives, whatever it takes the folder for:"
start_slowly first.log out=one/run lease.seconds=4
await "the first job saved nothing" has_saved run 20
expect 2 "in use by another process: process $job on" "${train[@]}" out=two/run train.stop_after=1
expect 2 "in use by another process" "${train[@]}" out=two/run train.stop_after=1 storage=disk
release_brake

echo "After a kill, a restart waits for the lease, and can be stopped meanwhile:"
kill -KILL $job
wait $job 2>/dev/null || true
"${train[@]}" out=two/run >waiter.log 2>&1 &
await "the restart did not wait" grep -q "waiting for the lease of process $job" waiter.log
kill -TERM $!
wait $! && fail "a stopped job claimed success"
start_slowly second.log out=two/run
await "the restart did not go on" has_saved run $(($(newest run) + 20))
grep "waiting for the lease" second.log
grep "resuming from" second.log || fail "the restart did not resume"

echo "A job that was frozen past its lease changes nothing once it wakes:"
release_brake
kill -STOP $job
await "the job did not freeze" is_stopped $job
last=$(($(newest run) + 35))
expect 0 "stopped after step $last" "${train[@]}" out=one/run train.stop_after=$last checkpoint.keep=3
: >two.journal
kill -CONT $job
wait $job && fail "the frozen job claimed success"
grep "lost the lease" second.log || fail "the frozen job did not say why it stopped"
# Threads may have passed their lease check: the saver can make two more changes, each log one.
[ "$(grep -vcE '/\.lease/|/unfinished-' two.journal)" -le 4 ] || fail "the frozen job went on writing: $(cat two.journal)"

echo "A passing fault is retried, a lasting one damages nothing, and a damaged checkpoint is set aside:"
goal=$((last + 5))
echo "1000 rank-00000.safetensors" >faults/read
expect 1 "Input/output error" "${train[@]}" out=two/run train.stop_after=$goal
has_saved run $last || fail "an outage cost a checkpoint"
echo "3 rank-00000.safetensors" >faults/read
echo "2 /checkpoints" >faults/list
echo "2 recipe.yaml" >faults/stat
echo "1 recipe.yaml" >faults/close
expect 0 "checkpoint of step $last" "${train[@]}" out=two/run train.stop_after=$last
[ "$(cut -c 1 faults/* | sort -u)" = 0 ] || fail "not every fault was met"
printf damage | dd of="$(step_folder bucket/run $last)/rank-00000.safetensors" bs=1 seek=99999 conv=notrunc status=none
echo "2 /metrics/unfinished-" >faults/close
expect 0 "step $last is damaged" "${train[@]}" out=one/run train.stop_after=$goal
[ "$(cut -c 1 faults/close)" = 0 ] || fail "no segment failed"
[ -e "$(step_folder bucket/run $last).damaged/rank-00000.safetensors" ] || fail "the damaged shard is gone"

echo "A shard that fails as it is closed makes no checkpoint:"
echo "1 rank-00000.safetensors" >faults/close
expect 1 "cannot write .*rank-00000.safetensors" "${train[@]}" out=one/run train.stop_after=$((goal + 1)) checkpoint.every=1e6
[ "$(newest run)" -eq $goal ] || fail "the failed save counts"

echo "Kills among frequent saves and segments leave metrics that reach the checkpoint:"
for host in two one two; do
    "${train[@]}" out=$host/run checkpoint.every=5 log.flush_seconds=0 >killed.log 2>&1 &
    await "the restart saved nothing" has_saved run $((goal + 5))
    kill -KILL $!
    wait $! 2>/dev/null || true
    goal=$(newest run)
    [ ! -e bucket/run/metrics.jsonl ] || fail "a stale metrics.jsonl passes for the run's"
    [ "$(losses s3/run | wc -l)" -ge "$goal" ] || fail "the checkpoint is ahead of the metrics"
done

echo "After all that, the run is bit for bit one on a disk:"
goal=$((goal + 2))
expect 0 "(saved)" "${train[@]}" out=one/run train.stop_after=$goal train.profile=true
[ -s bucket/run/trace.json ] || fail "there is no trace"
same bucket/run/metrics.jsonl <("$moxie" metrics two/run)
expect 0 "(saved)" "${train[@]}" out=disk train.stop_after=$goal checkpoint.every=1e6
same "$(step_folder bucket/run $goal)/rank-00000.safetensors" "$(step_folder disk $goal)/rank-00000.safetensors"
same <(losses two/run) <(losses disk)
[ "$(losses two/run | wc -l)" -eq $goal ] || fail "the metrics lack steps"
echo "$goal steps"

echo "It goes on when it is copied to a disk, and from there to a bucket:"
cp -r two/run copied
expect 0 "checkpoint of step $goal" "$moxie" train copied/recipe.yaml train.stop_after=$((goal + 1))
cp -r copied s3/copied
expect 0 "checkpoint of step $((goal + 1))" "$moxie" train s3/copied/recipe.yaml train.stop_after=$((goal + 2))
same <(losses bucket/copied | cut -d ' ' -f 1) <(seq $((goal + 2)))
same <(losses one/copied | sed -n "1,${goal}p") <(losses disk)

echo "Export, eval, and LoRA from the exported model:"
for precision in fp8 bf16; do
    expect 0 "" "$moxie" export two/run two/$precision --precision $precision
    expect 0 "" "$moxie" export disk $precision --precision $precision
    diff -r bucket/$precision $precision || fail "the $precision exports differ"
done
same <("$moxie" eval two/run 2>>eval.log) <("$moxie" eval disk 2>>eval.log)
lora=("$moxie" train "${settings[@]}" lora.rank=2 train.steps=4)
for host in two s3; do
    expect 0 "(saved)" "${lora[@]}" model.weights=$host/fp8 out=$host/lora-$host train.stop_after=2
    expect 0 "checkpoint of step 2" "${lora[@]}" model.weights=$host/fp8 out=$host/lora-$host
    expect 0 "" "$moxie" export $host/lora-$host $host/merged-$host
done
expect 0 "(saved)" "${lora[@]}" model.weights=fp8 out=lora
expect 0 "" "$moxie" export lora merged
for host in two s3; do same bucket/merged-$host/model.safetensors merged/model.safetensors; done

echo "A checkpoint that another host is reading is not pruned:"
held=$(step_folder bucket/run $goal)
echo >"$held/hold-v1-$(($(date +%s) + 3600))-0"
echo >"$(step_folder bucket/run $((goal - 2)))/hold-v1-1-0"
expect 0 "(saved)" "${train[@]}" out=one/run train.stop_after=$((goal + 1)) checkpoint.keep=1
[ "$(find bucket/run -name manifest.json | grep -vc damaged)" -eq 2 ] || fail "holds were not heeded"
grep -q "move to /run/checkpoints/step-[0-9]*/hold-v1-" two.journal || fail "the readers took no hold"

echo "Two ranks, each on its own host, with the data's cache on the bucket too:"
mkdir mount
cat >rank <<'END'
#!/bin/sh
host=one
[ "$OMPI_COMM_WORLD_RANK" = 0 ] || host=two
exec unshare --mount sh -c 'mount --bind "$0" mount && exec "$@"' $host "$@"
END
chmod +x rank
ranks=(mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 --mca btl "self,tcp" --mca btl_tcp_if_include lo
    --mca mpi_yield_when_idle 1 ./rank "$moxie")
pair=("${ranks[@]}" train "${settings[@]}" model.weights=bf16 train.steps=6 parallel.ep=2 checkpoint.every=2 parallel.timeout=5)
expect 0 "(saved)" "${pair[@]}" out=mount/pair data.cache=mount/cache train.stop_after=3
[ "$(cat ./*.journal | grep -c 'move to /cache/.*\.bin$')" -eq 1 ] || fail "the text was not tokenized exactly once"
echo '{"host": "gone", "process": 1}' >bucket/pair/.lease/v1-0000000000000001-1-11000ms.json # over twice the timeout
expect 0 "checkpoint of step 3" "${pair[@]}" out=mount/pair data.cache=mount/cache
expect 0 "(saved)" "${pair[@]}" out=pair
for rank in 0 1; do same {bucket/,}"$(step_folder pair 6)/rank-0000$rank.safetensors"; done
expect 0 "" "${ranks[@]}" export mount/pair mount/pair-model --shard-size 40KB
expect 0 "" "$moxie" export pair pair-model --shard-size 40KB
diff -r bucket/pair-model pair-model || fail "the ranks' export differs"

echo "Of jobs that start at once on a new folder, one runs:"
racers=()
for host in one two one two; do
    { "${train[@]}" out=$host/race train.stop_after=1 >>race.log 2>&1 || [ $? -eq 2 ]; } &
    racers+=($!)
done
for racer in "${racers[@]}"; do wait "$racer" || fail "a job failed, instead of being refused"; done
[ "$(grep -c 'stopped after step 1 (saved)' race.log)" -eq 1 ] || fail "not exactly one job trained"

! grep -E 'move to .*/step-[0-9]*/.*safetensors' ./*.journal || fail "a shard was renamed"
[ -z "$(find bucket -name '*.partial' -o -name 'v1-*' -o -name '.moxie-partial')" ] || fail "files were left behind: $(find bucket -name '*.partial' -o -name 'v1-*')"
[ ! -s forbidden.log ] || fail "something was done that a bucket cannot do"
echo "Nothing forbidden was done."
