"""The inputs that all runs of one search share. Imports neither torch nor Ray."""

import math
import uuid
from dataclasses import dataclass, field, replace

from tidetune.core.objectives import COST_METRICS
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.checkpoints import CheckpointStore
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.stores import Store


@dataclass(frozen=True)
class RunContext:
    config: SearchConfig
    dataset: Dataset
    store: Store
    memory_limit: float = math.inf
    uses_gpu: bool = False
    """Whether each run is assigned a GPU. A worker never selects a device by itself."""
    session_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """Distinguishes this search's workers from others on the same machine."""

    @property
    def checkpoints(self) -> CheckpointStore:
        search_id = self.config.origin.get("id")
        return CheckpointStore(self.store, self.config.name, search_id, self.session_id)

    @property
    def fingerprint(self) -> str | None:
        """The dataset's fingerprint, or None for a training function without `data`."""
        return self.dataset.fingerprint if self.dataset.shards else None

    @property
    def confirm_group_count(self) -> int | None:
        """The held-out groups that confirmation scores. None if only an evaluator knows them."""
        if not self.config.scores_held_out_groups:
            return 0
        return self.dataset.groups.get("confirm", 0) if self.dataset.shards else None

    def create_task(self) -> TaskWithDefaults:
        return self.config.task.load_class()(self.dataset.info)

    def to_ablation_context(self, epochs: int) -> RunContext:
        """Return a context with `epochs` and the single objective that selects the best epoch."""
        config = self.config
        directions, metric = config.objectives.directions, config.objectives.primary
        if metric in COST_METRICS:  # costs are constant across epochs
            directions = config.task.load_class().metrics
            metric = next(iter(directions))
        spec = config.spec.model_copy(update={"objective": {metric: directions[metric]}})
        return replace(self, config=replace(config, spec=spec, epochs=epochs))
