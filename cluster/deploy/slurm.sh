#!/bin/bash
# Starts Ray on every node of a Slurm allocation, runs one search there, and returns its exit code.
#   sbatch cluster/deploy/slurm.sh search.yaml --store s3://BUCKET/runs
# The arguments are those of `tidetune submit`. See docs/guides/deploy.md.
#SBATCH --job-name=tidetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=08:00:00
#SBATCH --no-kill
set -euo pipefail

if (($# == 0)); then
    echo "Pass a search file or preset: sbatch slurm.sh search.yaml --store s3://BUCKET/runs" >&2
    exit 2
fi

# Slurm runs this script on the first node, so the Jobs API need only listen on loopback.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${TIDETUNE_FIRST_PORT:-6379}
jobs_api=http://127.0.0.1:$((port + 1))
timeout=300

# A new token for each job. It stays in the environment, where other users cannot read it.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
# Ray's default, /tmp/ray, may be owned by a previous user of the node.
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/tidetune-$SLURM_JOB_ID}

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

start_ray() {
    local node=$1
    shift
    srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --dashboard-agent-listen-port=0 "$@" &
    steps+=($!)
}

count_live_nodes() {
    ray list nodes --address "$jobs_api" --filter state=ALIVE --limit 10000 --format json 2>/dev/null |
        grep -o '"node_id"' | wc -l
}

wait_for_started_nodes() {
    local deadline=$((SECONDS + timeout)) step
    echo "Waiting up to $timeout s for Ray on ${#steps[@]} of ${#nodes[@]} nodes." >&2
    until (($(count_live_nodes) >= ${#steps[@]})); do
        for step in "${steps[@]}"; do
            if ! kill -0 "$step" 2>/dev/null || ((SECONDS > deadline)); then
                echo "Ray did not start on every node. See above, and $RAY_TMPDIR on each." >&2
                exit 1
            fi
        done
        sleep 1
    done
}

start_ray "${nodes[0]}" --head --port="$port" --dashboard-host=127.0.0.1 \
    --dashboard-port=$((port + 1)) --ray-client-server-port=$((port + 2))
wait_for_started_nodes
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="${nodes[0]}:$port"
done
wait_for_started_nodes

tidetune submit "$@" --address "$jobs_api" --wait
