"""The record's tables at the latest migration. The row dataclasses document the columns."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    Text,
    func,
    literal_column,
)
from sqlalchemy.dialects.postgresql import JSONB

from tidetune.core import rows

REVISION = "0005"
VERSION_TABLE = "tidetune_version"

metadata = MetaData()

# JSON preserves key order. JSONB does not, but is faster to query.
_ORDERED_JSON = JSON(none_as_null=True)
_QUERYABLE_JSON = JSON(none_as_null=True).with_variant(JSONB(none_as_null=True), "postgresql")


def _build_search_column() -> Column:
    foreign_key = ForeignKey("tidetune_searches.name", ondelete="CASCADE")
    return Column("search", Text, foreign_key, primary_key=True)


searches = Table(
    "tidetune_searches",
    metadata,
    Column("name", Text, primary_key=True),
    Column("model", Text),
    Column("spec", _ORDERED_JSON),
    Column("origin", _ORDERED_JSON),
    Column("store", Text),
    Column("metric", Text),
    Column("direction", Text),
    Column("objectives", _ORDERED_JSON),
    Column("searched", _ORDERED_JSON),
    Column("budget", Integer),
    Column("state", Text),
    Column("data", Text),
    Column("fingerprint", Text),
    Column("memory_limit", Double),
    Column("versions", _ORDERED_JSON),
    Column("created_at", Double),
    Column("heartbeat_at", Double),
    Column("finished_at", Double),
    Column("driver", Text),
    Column("job", _ORDERED_JSON),
    Column("error", Text),
    Column("best", Integer),
    Column("verdict", Text),
    Column("confirmation", _ORDERED_JSON),
    Column("importances", _ORDERED_JSON),
    Column("screened", _ORDERED_JSON),
    Column("ablating", Boolean),
    Column("tags", _ORDERED_JSON),
    Column("note", Text),
    Column("effects", _ORDERED_JSON),
)

trials = Table(
    "tidetune_trials",
    metadata,
    _build_search_column(),
    Column("number", Integer, primary_key=True),
    Column("params", _QUERYABLE_JSON),
    Column("seed", BigInteger),
    Column("state", Text),
    Column("score", Double),
    Column("metrics", _QUERYABLE_JSON),
    Column("best_epoch", Integer),
    Column("epochs", Integer),
    Column("merit", Double),
    Column("pareto", Boolean),
    Column("checkpoint", Text),
    Column("details", _ORDERED_JSON),
    Column("test", _ORDERED_JSON),
    Column("error", Text),
    Column("node", Text),
    Column("device", Text),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("seconds", Double),
    Column("pruning", _ORDERED_JSON),
)

epochs = Table(
    "tidetune_epochs",
    metadata,
    _build_search_column(),
    Column("trial", Integer, primary_key=True),
    Column("epoch", Integer, primary_key=True),
    Column("score", Double),
    Column("metrics", _QUERYABLE_JSON),
    Column("seconds", Double),
    Column("wait_seconds", Double),
    Column("samples_per_second", Double),
    Column("memory_bytes", Double),
    Column("node", Text),
    Column("device", Text),
    Column("at", Double),
)

confirmations = Table(
    "tidetune_confirmations",
    metadata,
    _build_search_column(),
    Column("trial", Integer, primary_key=True),
    Column("repeat", Integer, primary_key=True),
    Column("score", Double),
    Column("resampled", _ORDERED_JSON),
    Column("seconds", Double),
    Column("error", Text),
    Column("trial_count", Integer),
)

ablations = Table(
    "tidetune_ablations",
    metadata,
    _build_search_column(),
    Column("trial", Integer, primary_key=True),
    Column("epochs", Integer, primary_key=True),
    Column("layout", _ORDERED_JSON),
    Column("costs", _ORDERED_JSON),
    Column("device", Text),
)

ablation_runs = Table(
    "tidetune_ablation_runs",
    metadata,
    _build_search_column(),
    Column("trial", Integer, primary_key=True),
    Column("epochs", Integer, primary_key=True),
    Column("variant", Text, primary_key=True),
    Column("repeat", Integer, primary_key=True),
    Column("state", Text),
    Column("scores", _ORDERED_JSON),
    Column("counts", _ORDERED_JSON),
    Column("best_epoch", Integer),
    Column("seconds", Double),
    Column("error", Text),
)

CHILD_TABLES: dict[type, Table] = {
    rows.TrialRow: trials,
    rows.EpochRow: epochs,
    rows.ConfirmationRow: confirmations,
    rows.AblationRow: ablations,
    rows.AblationRunRow: ablation_runs,
}
"""Maps each child row type of a search to its table."""

_SIGN = literal_column(
    "(SELECT CASE direction WHEN 'max' THEN 1 ELSE -1 END FROM tidetune_searches AS own "
    "WHERE own.name = tidetune_trials.search)",
    Double,
)

RANKING = (
    trials.c.merit.is_(None),
    func.coalesce(trials.c.merit, trials.c.score * _SIGN).desc().nulls_last(),
    trials.c.metrics["loss"].as_float().asc().nulls_last(),
    trials.c.number,
)
"""Leaderboard sort keys: trials eligible to win first, then score, then loss."""
