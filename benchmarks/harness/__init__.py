"""Workloads, process control and statistics shared by the benchmarks."""
