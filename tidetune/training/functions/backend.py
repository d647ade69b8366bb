"""The `Backend` of a training function."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tidetune.core import messages
from tidetune.core.utils.locked_directories import (
    create_trial_directory,
    remove_stale_trial_directories,
)
from tidetune.storage.checkpoint_files import write_files
from tidetune.storage.checkpoints import open_checkpoint
from tidetune.storage.record.writer import to_json_value
from tidetune.training.backend import TrainingSpec
from tidetune.training.bootstrap_summary import summarize_bootstrap
from tidetune.training.functions import protocol
from tidetune.training.functions.rank_groups import ProcessGroup, RankGroup, ThreadGroup
from tidetune.training.functions.training import FunctionTraining
from tidetune.training.run_context import RunContext


class FunctionBackend:
    """Reuses its ranks between runs, so that imports and data are loaded once.

    With `is_isolated`, even one rank is a process, so that the function changes nothing in the
    caller's process. `timeout` limits each wait for the function, in seconds.
    """

    def __init__(
        self,
        context: RunContext,
        node: str = "",
        is_isolated: bool = False,
        timeout: float | None = None,
    ) -> None:
        self._context, self._node, self._timeout = context, node, timeout
        resources = context.config.spec.resources
        self._uses_processes = is_isolated or resources.processes > 1
        self._idle_groups: list[RankGroup] = []
        remove_stale_trial_directories()
        context.config.task.load_function()
        if self._uses_torch_gpu:
            from tidetune.training.devices import require_gpu

            require_gpu()

    def start_training(self, run: TrainingSpec, state: bytes | None = None) -> FunctionTraining:
        config, ranks = self._context.config, self._acquire_ranks()
        return FunctionTraining(
            config, run, state, self._node, ranks, self._release_ranks, self._timeout
        )

    def score_test_split(self, uri: str, identity: Mapping[str, Any]) -> dict[str, Any] | None:
        manifest, files = open_checkpoint(uri, identity)
        params = self._context.config.space.restore_params(manifest["settings"])
        with create_trial_directory() as parent:
            request = protocol.Evaluate(params, parent / "checkpoint", "test", None)
            write_files(request.directory, files)
            ranks, scores, is_reusable = self._acquire_ranks(), None, False
            try:
                scores, is_reusable = ranks.call_ranks(request, only_first=True)[0], True
            finally:
                self._release_ranks(ranks, is_reusable)
        if scores is None:
            return None
        summary = summarize_bootstrap(scores.resampled, scores.groups)
        return to_json_value({"metrics": scores.metrics, **summary, "details": {}})

    def execute_custom_run(self, run: messages.RunSpec) -> Iterator[messages.Result]:
        raise TypeError(f"A training function cannot execute a {type(run).__name__}.")

    def is_device_broken(self) -> bool:
        if not self._uses_torch_gpu:
            return False
        from tidetune.training.devices import find_gpu_problem

        return find_gpu_problem() is not None

    def close(self) -> None:
        while self._idle_groups:
            self._idle_groups.pop().close()

    @property
    def _uses_torch_gpu(self) -> bool:
        return self._context.uses_gpu and not self._uses_processes and "torch" in sys.modules

    def _acquire_ranks(self) -> RankGroup:
        if self._idle_groups:
            return self._idle_groups.pop()
        return ProcessGroup(self._context) if self._uses_processes else ThreadGroup(self._context)

    def _release_ranks(self, ranks: RankGroup, is_reusable: bool) -> None:
        if is_reusable:
            self._idle_groups.append(ranks)
        else:
            ranks.close()
