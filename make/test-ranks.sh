#!/bin/sh
# The slow checks of sharded training, run by `make test-ranks`. They run in a network namespace of
# their own, where loopback carries only the ranks' bytes, and a second one stands for another
# machine. That needs unshare, nsenter and ip, and a kernel that lets this user make namespaces.
set -eu

if [ -z "${NEAP_RANKS_FOLDER:-}" ]; then
  NEAP_RANKS_FOLDER=$(mktemp -d)
  export NEAP_RANKS_FOLDER NEAP_THREADS=1
  trap 'rm -rf "$NEAP_RANKS_FOLDER"' EXIT
  unshare --map-root-user --net sh "$0" "$@"
  exit
fi
work=$NEAP_RANKS_FOLDER
ip link set lo up

launch() {
  interface=$1
  shift
  timeout -k 5 600 mpirun --allow-run-as-root --oversubscribe --bind-to none --stdin none \
    --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include "$interface" \
    --mca oob_tcp_if_include "$interface" --mca mpi_yield_when_idle 1 -x NEAP_THREADS "$@"
}

on() {
  count=$1
  shift
  launch lo -n "$count" luajit "$@"
}

# Each job after the first resumes the checkpoints of 4 ranks.
checks() {
  for ranks in 4 3 2; do
    echo "== $ranks ranks"
    on $ranks spec/support/ranks/sharding.lua cpu "$work/"
  done
}

machines() {
  unshare --net --uts sh -c "hostname second && touch '$work/ready' && exec sleep 1800" &
  holder=$!
  trap 'kill $holder' EXIT
  until [ -e "$work/ready" ]; do kill -0 $holder && sleep 0.1 || exit 1; done
  ip link add near type veth peer name far netns $holder
  ip address add 10.0.0.1/24 dev near
  ip link set near up
  nsenter -t $holder --net sh -c 'ip link set lo up; ip address add 10.0.0.2/24 dev far; ip link set far up'
  printf '#!/bin/sh\nshift\nexec nsenter -t %d --net --uts sh -c "$*"\n' $holder >"$work/enter"
  chmod +x "$work/enter"
  for ranks in 4 3 2; do
    echo "== $ranks ranks in two network namespaces"
    launch 10.0.0.0/24 --mca plm_rsh_agent "$work/enter" --wdir "$PWD" \
      --host "10.0.0.1:$((ranks - ranks / 2)),10.0.0.2:$((ranks / 2))" -n $ranks \
      luajit spec/support/ranks/sharding.lua cpu "$work/" '^GPT2' 'Muon, compiled, [bs]' 'checkpoint of'
  done
  awk '$1 == "near:" { print "bytes between them:", $2 + $10; exit $2 < 1e6 }' /proc/net/dev
}

costs() {
  on 4 bench/sharding.lua cost --check
  for flag in --compile --bfloat16 --shard; do on 4 bench/sharding.lua cost $flag --check; done
  on 8 bench/sharding.lua plan --check
}

# usage: compare NAME ARGUMENT...   runs a command alone and on 4 ranks, into NAME-1 and NAME-4
compare() {
  out=$work/$1
  shift
  luajit bin/neap "$@" --out "$out-1" | grep -a ': validation loss' >"$out-1.log"
  on 4 bin/neap "$@" --out "$out-4" --shard-weights --tensor-parallel 2 |
    grep -ao 'step [0-9]*: validation loss[^[:cntrl:]]*' | tee "$out-4.log"
  cmp "$out-1.log" "$out-4.log"
}

commands() {
  cat docs/architecture.md docs/compiler.md >"$work/text.txt"
  for n in $(seq 20); do echo "{\"prompt\": \"say $n\", \"completion\": \" $((n * n))\"}"; done >"$work/replies.jsonl"
  for n in $(seq 20); do echo "{\"prompt\": \"$n\", \"chosen\": \" a\", \"rejected\": \" $n\"}"; done >"$work/pairs.jsonl"
  compare base train --data "$work/text.txt" --depth 2 --vocab 300 --context 16 --batch 6 --steps 3
  set -- finetune --model "$work/base-4" --format plain --steps 2 --batch 4
  compare full "$@" --data "$work/replies.jsonl"
  compare merged "$@" --data "$work/replies.jsonl" --lora 2 --merge
  compare preferred "$@" --data "$work/pairs.jsonl"
  compare characters train --text "$work/text.txt" --recipe cpu --steps 2
}

[ $# -gt 0 ] || set -- checks machines costs commands
for part; do "$part"; done
