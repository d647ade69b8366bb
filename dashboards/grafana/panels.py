"""Builders for the panel types that the dashboards use."""

from inspect import cleandoc
from string import ascii_uppercase
from typing import Any, Self

from grafana_foundation_sdk.builders import (
    barchart,
    common,
    dashboard,
    stat,
    statetimeline,
    table,
    timeseries,
    trend,
    xychart,
)
from grafana_foundation_sdk.cog import builder, variants
from grafana_foundation_sdk.models import common as models
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    MatcherConfig,
    ValueMap,
    ValueMappingResult,
)

Size = tuple[int, int]
"""(width, height) in grid units. The grid has 24 columns."""

_STATES_BY_COLOR = {
    "green": ("completed", "succeeded", "better"),
    "blue": ("running", "pending"),
    "#8e8e8e": ("pruned", "stopped", "unconfirmed"),
    "orange": ("interrupted", "diverged", "no_clear_winner"),
    "red": ("failed",),
}
STATE_MAPPING = ValueMap(
    {
        state: ValueMappingResult(text=state.replace("_", " "), color=color)
        for color, states in _STATES_BY_COLOR.items()
        for state in states
    }
)


class SqlQuery(variants.Dataquery, builder.Builder[variants.Dataquery]):
    """A PostgreSQL query target, which the Foundation SDK does not provide."""

    def __init__(self, ref_id: str, sql: str, sql_format: str) -> None:
        self.ref_id, self.sql, self.sql_format = ref_id, cleandoc(sql), sql_format
        self.datasource: models.DataSourceRef | None = None

    def build(self) -> Self:
        return self

    def to_json(self) -> dict[str, object]:
        return {
            "refId": self.ref_id,
            "datasource": self.datasource,
            "editorMode": "code",
            "rawQuery": True,
            "format": self.sql_format,
            "rawSql": self.sql,
        }


def build_style(**properties: Any) -> list[DynamicConfigValue]:
    """Build field overrides. Underscores become dots: `custom_width` sets `custom.width`."""
    return [DynamicConfigValue(name.replace("_", "."), value) for name, value in properties.items()]


def build_link(title: str, url: str) -> list[DynamicConfigValue]:
    return build_style(links=[{"title": title, "url": url}])


def build_state_style() -> list[DynamicConfigValue]:
    return build_style(mappings=[STATE_MAPPING], custom_cellOptions={"type": "color-text"})


def build_gauge_style() -> list[DynamicConfigValue]:
    """Show a fraction as a bar in a table cell."""
    blue, gauge = {"mode": "fixed", "fixedColor": "blue"}, {"type": "gauge", "mode": "basic"}
    return build_style(unit="percentunit", min=0, max=1, color=blue, custom_cellOptions=gauge)


def build_wrap_style() -> list[DynamicConfigValue]:
    return build_style(custom_cellOptions={"type": "auto", "wrapText": True})


def build_pivot(row: str, column: str, ref_id: str | None = None) -> DataTransformerConfig:
    """Pivot `value` into one field per `column`, after a key field named by `get_pivot_key`.

    SQL cannot pivot here, because hyperparameter and metric names are not known in advance.
    """
    options = {"rowField": row, "columnField": column, "valueField": "value", "emptyValue": "null"}
    query_filter = MatcherConfig("byRefId", ref_id) if ref_id else None
    return DataTransformerConfig("groupingToMatrix", filter_val=query_filter, options=options)


def get_pivot_key(row: str, column: str) -> str:
    return f"{row}\\{column}"


def _configure_panel(
    panel: Any, title: str, size: Size, *queries: str, sql_format: str = "table"
) -> Any:
    for ref_id, sql in zip(ascii_uppercase, queries, strict=False):
        panel.with_target(SqlQuery(ref_id, sql, sql_format))
    return panel.title(title).span(size[0]).height(size[1])


def _apply_chart_defaults(panel: Any) -> Any:
    palette = dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC)
    return panel.legend(common.VizLegendOptions().show_legend(True)).color_scheme(palette)


def _preserve_strings(panel: Any) -> Any:
    # Without unit="string", Grafana formats a name such as "1.10" as a number.
    return panel.override_by_field_type("string", build_style(unit="string"))


def build_table(title: str, size: Size, *queries: str) -> table.Panel:
    return _preserve_strings(_configure_panel(table.Panel(), title, size, *queries).inspect(True))


def build_sentences(title: str, size: Size, sql: str) -> table.Panel:
    """`sql` returns one text column. A text panel would interpret it as Markdown or HTML."""
    return (
        build_table(title, size, sql)
        .show_header(False)
        .override_by_field_type("string", build_wrap_style())
    )


def build_comparison(
    title: str, size: Size, row: str, sql: str, column: str = "trial"
) -> table.Panel:
    """`sql` returns the columns `row`, `column` and `value`, pivoted to one field per `column`."""
    return (
        build_table(title, size, sql)
        .with_transformation(build_pivot(row, column))
        .override_by_name(get_pivot_key(row, column), build_style(displayName=row.capitalize()))
    )


def build_stat(title: str, size: Size, sql: str) -> stat.Panel:
    """Display every column, including text, of the single row that `sql` returns."""
    all_fields = common.ReduceDataOptions().calcs(["lastNotNull"]).fields("/.*/")
    text_color = dashboard.FieldColor().mode(FieldColorModeId.FIXED).fixed_color("text")
    return (
        _preserve_strings(_configure_panel(stat.Panel(), title, size, sql))
        .reduce_options(all_fields)
        .text_mode(models.BigValueTextMode.VALUE_AND_NAME)
        .graph_mode(models.BigValueGraphMode.NONE)
        .color_scheme(text_color)
        .mappings([STATE_MAPPING])
        .no_value("-")
    )


def build_trend(title: str, size: Size, x: str, sql: str) -> trend.Panel:
    """`sql` must return rows in ascending order of `x`."""
    return (
        _apply_chart_defaults(_configure_panel(trend.Panel(), title, size, sql))
        .x_field(x)
        .span_nulls(True)
    )


def build_pivot_trend(
    title: str, size: Size, x: str, sql: str, series: str = "trial"
) -> trend.Panel:
    """`sql` must return the columns `x`, `series` and `value`, in ascending order of `x`."""
    return (
        build_trend(title, size, get_pivot_key(x, series), sql)
        .with_transformation(build_pivot(x, series))
        .override_by_name(get_pivot_key(x, series), build_style(custom_axisLabel=x))
    )


def build_scatter(title: str, size: Size, *queries: str) -> xychart.Panel:
    """Each query returns `x`, a numeric column named after its series, and tooltip text."""
    x = xychart.XychartXYSeriesConfigX().matcher(xychart.MatcherConfig().id("byName").options("x"))
    return (
        _apply_chart_defaults(_configure_panel(xychart.Panel(), title, size, *queries))
        .series([xychart.XYSeriesConfig().x(x)])
        .point_size(xychart.XychartFieldConfigPointSize().fixed(7))
    )


def build_bar_chart(title: str, size: Size, label: str, sql: str) -> barchart.Panel:
    return (
        _preserve_strings(
            _apply_chart_defaults(_configure_panel(barchart.Panel(), title, size, sql))
        )
        .x_field(label)
        .orientation(models.VizOrientation.HORIZONTAL)
        .x_tick_label_max_length(40)
    )


def build_time_series(title: str, size: Size, unit: str, sql: str) -> timeseries.Panel:
    """`sql` must return `time`, `metric` (the series name) and `value`, ordered by `time`."""
    panel = _apply_chart_defaults(
        _configure_panel(timeseries.Panel(), title, size, sql, sql_format="time_series")
    )
    return panel.unit(unit).min(0).max_data_points(100).interval("10s")


def build_timeline(title: str, size: Size, sql: str) -> statetimeline.Panel:
    """`sql` must return `time`, `trial` and `value` (the trial state), ordered by `time`."""
    return (
        _apply_chart_defaults(_configure_panel(statetimeline.Panel(), title, size, sql))
        .with_transformation(build_pivot("time", "trial"))
        .mappings([STATE_MAPPING])
    )
