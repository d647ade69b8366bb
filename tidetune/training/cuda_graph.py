"""CUDA graph capture and replay of an optimizer step."""

from collections.abc import Callable

import torch

from tidetune.training.data_loader import Block

Step = Callable[..., None]
"""Takes the batches of one optimizer step."""

# Lazily initialized state (optimizer moments, cuDNN plans) must exist before capture.
_EAGER_STEPS = 3


class GraphedStep:
    """Replays a captured step for `batch_count` batches of `batch_size`. Others run eagerly.

    `step` is passed on each call: storing it would create a reference cycle that holds the
    trainer's GPU memory until the next garbage collection.
    """

    def __init__(self, batch_size: int, batch_count: int = 1) -> None:
        self._batch_sizes = [batch_size] * batch_count
        self._stream = torch.cuda.Stream()
        self._eager_steps = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Block] = []

    def __call__(self, step: Step, *batches: Block) -> None:
        if [len(batch["group"]) for batch in batches] != self._batch_sizes:
            step(*batches)
        elif self._eager_steps < _EAGER_STEPS:
            self._eager_steps += 1
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step(*batches)
            torch.cuda.current_stream().wait_stream(self._stream)
        else:
            if self._graph is None:
                self._inputs = [
                    {name: column.clone() for name, column in batch.items()} for batch in batches
                ]
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream):
                    step(*map(dict, self._inputs))  # `augment_batch` may replace entries
            for inputs, batch in zip(self._inputs, batches, strict=True):
                for name, column in batch.items():
                    inputs[name].copy_(column)
            self._graph.replay()
