"""Scaling efficiency by node count. The nodes are simulated on one machine, over loopback.

Each node runs one sleep-only trial at a time. Efficiency is the steady-state trials per second,
after every worker has started, divided by the rate with zero overhead. The repeats are consecutive
windows of one search. The stock search runs on the largest cluster only.
"""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.packing import Packing
from benchmarks.harness.result import Result, log_progress
from benchmarks.harness.search_runner import SearchRun, run_stock_search, run_tidetune_search
from benchmarks.harness.sleep_task import build_sleep_search, compute_steady_state_rates
from tests.clusters import Cluster


@dataclass(frozen=True)
class Size:
    nodes: tuple[int, ...]
    trials_per_node: int
    seconds: float
    repeats: int


SIZES = {
    "tiny": Size((2,), trials_per_node=6, seconds=0.5, repeats=2),
    "reduced": Size((1, 4, 8), trials_per_node=20, seconds=1, repeats=3),
    "full": Size((1, 4, 8), trials_per_node=32, seconds=10, repeats=5),
}


def run_benchmark(size: Size, directory: Path) -> Result:
    def compute_efficiencies(run: SearchRun, nodes: int) -> list[float]:
        rates = compute_steady_state_rates(
            [epoch.end_time for epoch in run.epochs], nodes, size.repeats
        )
        return [rate * size.seconds / nodes for rate in rates]

    rows, cluster_size = [], 0
    with Cluster() as cluster:
        environment = cluster.environment | {"RAY_ADDRESS": cluster.head["gcs"]}
        for nodes in sorted(size.nodes):
            log_progress(f"Scaling the cluster to {nodes} nodes")
            for _ in range(nodes - cluster_size):
                cluster.add_node(num_cpus=1, num_gpus=0)
            cluster_size = nodes
            content = build_sleep_search(directory, nodes * size.trials_per_node, size.seconds)
            run = run_tidetune_search(content, directory, environment)
            ours = compute_efficiencies(run, nodes)
            rows.append({"nodes": nodes, "efficiency": statistics.median(ours)} | run.get_timing())
        stock = run_stock_search(content, Packing(cluster_size), directory, environment)
    return Result(
        f"efficiency on {cluster_size} simulated nodes",
        True,
        ours,
        compute_efficiencies(stock, cluster_size),
        details={"ours": rows, "stock": [{"nodes": cluster_size} | stock.get_timing()]},
    )
