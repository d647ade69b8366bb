"""Measure tidetune against stock Ray Tune. Progress goes to standard error."""

import argparse
import json
import os
import runpy
import sys
import tempfile
import time
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from benchmarks import comparisons
from benchmarks.harness.result import describe_hardware, format_lines

COMPARISONS = tuple(module.name.replace("_", "-") for module in iter_modules(comparisons.__path__))
"""Each names a module with `SIZES` and `run_benchmark(size, directory)`."""

STANDALONE_BENCHMARKS = ("dashboards", "mfgcn-quality")

# If set, these would send a benchmark's trials or records to a real cluster, database or store.
_IGNORED_VARIABLES = ("RAY_ADDRESS", "TIDETUNE_DB", "TIDETUNE_STORE")


def get_module_name(name: str) -> str:
    return f"benchmarks{'.comparisons' if name in COMPARISONS else ''}.{name.replace('-', '_')}"


def apply_overrides(size: Any, assignments: list[str]) -> Any:
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        try:
            is_text = isinstance(getattr(size, key), str)
            size = replace(size, **{key: value if is_text else json.loads(value)})
        except AttributeError, TypeError, ValueError:
            keys = ", ".join(asdict(size))
            raise ValueError(
                f"cannot set {assignment}. Give a JSON value to one of: {keys}."
            ) from None
    return size


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"{' and '.join(STANDALONE_BENCHMARKS)} take their own options: see NAME --help.",
    )
    parser.add_argument("name", choices=COMPARISONS + STANDALONE_BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    sizes = parser.add_mutually_exclusive_group()
    for size, help_text in ("full", "the papers' scale"), ("tiny", "a smoke test"):
        sizes.add_argument(
            f"--{size}", dest="size", action="store_const", const=size, help=help_text
        )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override one field of the workload, as in repeats=5",
    )
    return parser


def main(arguments: list[str]) -> None:
    if arguments and arguments[0] in STANDALONE_BENCHMARKS:
        sys.argv = arguments
        runpy.run_module(get_module_name(arguments[0]), run_name="__main__")
        return
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.name in STANDALONE_BENCHMARKS:
        parser.error(f"put {options.name} before its options.")
    benchmark = import_module(get_module_name(options.name))
    try:
        size = apply_overrides(benchmark.SIZES[options.size or "reduced"], options.set)
    except ValueError as error:
        parser.error(str(error))
    for variable in _IGNORED_VARIABLES:
        os.environ.pop(variable, None)
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tidetune-benchmark-") as directory:
        result = benchmark.run_benchmark(size, Path(directory))
    document = {"benchmark": options.name} | result.to_dict()
    document |= {"hardware": describe_hardware(), "workload": asdict(size)}
    document["benchmark_seconds"] = round(time.monotonic() - start_time)
    print(json.dumps(document) if options.json else "\n".join(format_lines(document)))


if __name__ == "__main__":
    main(sys.argv[1:])
