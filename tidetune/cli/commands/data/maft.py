"""The `data generate maft` and `data import maft` commands."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tidetune.cli.commands.data.inspect import (
    ColumnMappings,
    DateOrder,
    Timezone,
    parse_column_mappings,
)
from tidetune.cli.commands.data.show import check_and_show_dataset, show_dataset
from tidetune.cli.options import ForModel, Json, Overwrite
from tidetune.cli.rendering.progress import show_progress_bar, track_stages
from tidetune.core.errors import InputError


def generate_maft(
    out: Annotated[str, typer.Argument(metavar="OUT", help="A directory or s3://bucket/prefix.")],
    groups: Annotated[int, typer.Option(help="Scenes to compose; each gives four rows.")] = 4000,
    image_size: Annotated[int, typer.Option(metavar="PX", help="Image width and height.")] = 224,
    ships: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Photographs of ships, with Pascal VOC annotations."),
    ] = None,
    audio: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Recordings, in subdirectories cargo, passenger, tanker and tug."
        ),
    ] = None,
    ais: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An AIS log, CSV or NMEA. Repeat it for each log."),
    ] = None,
    timezone: Timezone = None,
    column: ColumnMappings = None,
    date_order: DateOrder = None,
    seed: Annotated[int, typer.Option(help="The same seed and inputs give the same rows.")] = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Compose aerial, SAR, sound and AIS scenes. Omitted inputs are synthesized."""
    from tidetune.maritime.maft.generate import generate_dataset

    with show_progress_bar("Generating") as on_progress:
        dataset = generate_dataset(
            out,
            groups=groups,
            image_size=image_size,
            seed=seed,
            ships=ships,
            audio=audio,
            ais=ais or (),
            timezone=timezone,
            columns=parse_column_mappings(column),
            date_order=date_order,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    show_dataset(dataset, as_json)


def import_manifest(
    out: Annotated[str, typer.Argument(metavar="OUT", help="A directory or s3://bucket/prefix.")],
    manifest: Annotated[
        Path,
        typer.Argument(metavar="MANIFEST", help="A CSV file of labels, groups, AIS and paths."),
    ],
    root: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Base directory of paths. Default: the manifest's."),
    ] = None,
    column: ColumnMappings = None,
    feature: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An AIS column to use. Default: all numeric columns."),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="SENSOR", help="Exclude aerial, sar, acoustic or ais."),
    ] = None,
    image_size: Annotated[
        int | None, typer.Option(metavar="PX", help="Image width and height. Default: 224.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same splits.")] = 0,
    for_model: ForModel = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert your images, recordings and AIS values into a dataset."""
    from tidetune.maritime.maft import importer
    from tidetune.storage.exports import read_export_metadata

    if for_model and (feature or image_size):
        raise InputError("--for takes the model's features and image size. Omit those options.")
    if for_model:
        import_dataset = partial(
            importer.import_inference_data,
            training_info=read_export_metadata(for_model, "maft").info,
        )
    else:
        resolution = 224 if image_size is None else image_size
        import_dataset = partial(
            importer.import_manifest, features=feature or (), image_size=resolution, seed=seed
        )
    with track_stages() as on_progress:
        dataset = import_dataset(
            out,
            manifest,
            root=root,
            columns=parse_column_mappings(column),
            without=without or (),
            overwrite=overwrite,
            on_progress=on_progress,
        )
    check_and_show_dataset(dataset, as_json)
