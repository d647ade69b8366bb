"""The `data generate mfgcn`, `data generate sensors` and `data import mfgcn` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tidetune.cli.commands.data.inspect import (
    ColumnMappings,
    DateOrder,
    Timezone,
    Unit,
    parse_column_mappings,
)
from tidetune.cli.commands.data.show import check_and_show_dataset, show_dataset
from tidetune.cli.options import ForModel, Json, Overwrite
from tidetune.cli.rendering.console import print_line
from tidetune.cli.rendering.progress import show_progress_bar, track_stages

OutputUri = Annotated[str, typer.Argument(metavar="OUT", help="A directory or s3://bucket/prefix.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same dataset.")]


def generate_mfgcn(
    out: OutputUri,
    segments: Annotated[int, typer.Option(help="Five-minute segments of one ship each.")] = 500,
    abnormal_share: Annotated[
        float, typer.Option(help="The fraction of segments with an event. The paper's is 47/500.")
    ] = 0.094,
    sheet: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also draw some tracks into this PNG file.")
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Simulate waterway traffic as AIS, video, LiDAR and a water gauge would report it."""
    from tidetune.maritime.mfgcn import contact_sheet
    from tidetune.maritime.mfgcn.generate import generate_dataset as simulate

    with show_progress_bar("Generating") as on_progress:
        dataset = simulate(
            out,
            segments=segments,
            abnormal_share=abnormal_share,
            seed=seed,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if sheet:
        contact_sheet.save_contact_sheet(dataset, sheet, overwrite)
    show_dataset(dataset, as_json)


def generate_sensors(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new directory.")],
    scenes: Annotated[int, typer.Option(min=1, max=200, help="Nine minutes of traffic each.")] = 24,
    seed: Seed = 0,
) -> None:
    """Simulate raw AIS, gauge, LiDAR and video files, as input for `data import mfgcn`."""
    from tidetune.maritime.mfgcn.simulator.raw_files.writer import write_raw_files

    with track_stages() as on_progress:
        write_raw_files(out, scenes, seed, on_progress)
    print_line(
        f"Import them with: tidetune data import mfgcn DATASET --ais {out}/ais.csv "
        f"--waterway {out}/waterway.geojson --gauge {out}/gauge.csv "
        f"--lidar {out}/lidar --video {out}/video"
    )


Paths = list[Path] | None


def _build_option(metavar: str, help_text: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help_text, **limits)


def import_logs(
    out: OutputUri,
    ais: Annotated[list[Path], _build_option("FILE", "An AIS log. Repeat it for each log.")],
    test_ais: Annotated[
        Paths,
        _build_option("FILE", "A log for the test split. Default: a fifth of the time in --ais."),
    ] = None,
    waterway: Annotated[
        Path | None, _build_option("GEOJSON", "The fairway, bridges, scanners and cameras.")
    ] = None,
    labels: Annotated[
        Path | None, _build_option("CSV", "Your events: vessel, start, end and label.")
    ] = None,
    gauge: Annotated[Paths, _build_option("FILE", "A water-level record.")] = None,
    lidar: Annotated[
        Paths, _build_option("DIR", "LAS, LAZ or PCD scans, with timestamped file names.")
    ] = None,
    video: Annotated[
        Paths,
        _build_option("FILE|DIR", "MOT boxes or recordings, with start times in the file names."),
    ] = None,
    timezone: Timezone = None,
    gauge_timezone: Annotated[
        str | None, _build_option("TZ", "The gauge's time zone. Default: --timezone.")
    ] = None,
    unit: Unit = None,
    column: ColumnMappings = None,
    date_order: DateOrder = None,
    horizon: Annotated[
        tuple[int, int] | None,
        _build_option(
            "FROM TO",
            "Warning horizon in seconds. Default: 30 120, or 10 60 with --labels or --waterway.",
        ),
    ] = None,
    staleness: Annotated[
        float | None,
        _build_option(
            "SECONDS",
            "The age at which a frame or scan counts as missing. Default: the sensor's period.",
        ),
    ] = None,
    detector: Annotated[
        str | None,
        _build_option("NAME|DIR", "The ship detector for video. Default: DETR ResNet-50."),
    ] = None,
    detect_every: Annotated[int, _build_option("SECONDS", "The detection interval.", min=1)] = 5,
    seed: Seed = 0,
    for_model: ForModel = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Align AIS with your other sensors, and label it from your events or by rule."""
    from tidetune.maritime.mfgcn.importer.ais_import import import_ais
    from tidetune.maritime.mfgcn.importer.auxiliary_inputs import AuxiliaryOptions
    from tidetune.storage.exports import read_export_metadata

    auxiliary_inputs = AuxiliaryOptions(
        waterway=waterway,
        labels=labels,
        gauge=gauge or (),
        lidar=lidar or (),
        video=video or (),
        unit=unit,
        gauge_timezone=gauge_timezone,
        horizon=horizon,
        staleness=staleness,
        detector=detector or AuxiliaryOptions.detector,
        detect_every=detect_every,
    )
    with track_stages() as on_progress:
        dataset = import_ais(
            out,
            ais,
            test_ais or (),
            extra=auxiliary_inputs,
            timezone=timezone,
            columns=parse_column_mappings(column),
            date_order=date_order,
            seed=seed,
            model=read_export_metadata(for_model, "mfgcn") if for_model else None,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    check_and_show_dataset(dataset, as_json)
