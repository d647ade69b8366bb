"""Synthetic photographs, recordings and AIS logs in the supported input formats."""

import numpy as np
import pyarrow as pa
import soundfile
from PIL import Image, ImageDraw

BOX = (30, 20, 110, 70)


def build_annotation(box=BOX, size=(160, 100), filename="photo.png"):
    edges = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    return (
        f"<annotation><filename>{filename}</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size><object><name>boat</name>"
        f"<bndbox>{''.join(f'<{edge}>{value}</{edge}>' for edge, value in edges)}</bndbox>"
        "</object></annotation>"
    )


def write_photograph(directory, name, shade=0):
    """Write a light hull on dark water, diagonal with its bow to the upper left, and its XML."""
    directory.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (160, 100), (10, 40, 60))
    hull = [(31, 21), (62, 26), (109, 54), (100, 69), (52, 42)]
    ImageDraw.Draw(image).polygon(hull, fill=(230, 220, 200 - shade))
    image.save(directory / f"{name}.png")
    (directory / f"{name}.xml").write_text(build_annotation(filename=f"{name}.png"))


def write_recording(path, seed, rate=8000, seconds=1.5):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).normal(0, 0.1, round(rate * seconds))
    soundfile.write(path, noise, rate, subtype="FLOAT")


def write_log(path, vessel_count, reports=6, knots=9):
    lines = ["MMSI,BaseDateTime,LAT,LON,SOG,COG,Heading"]
    lines += [
        f"{367000000 + vessel},2023-01-01T00:{minute:02d}:00,40.{minute:03d},-74.{vessel:03d},"
        f"{knots + vessel / 100},10.0,12"
        for vessel in range(vessel_count)
        for minute in range(reports)
    ]
    path.write_text("\n".join(lines))
    return path


def read_rows_by_split(dataset):
    return {
        split: pa.concat_tables(dataset.iter_tables(split)).to_pylist()
        for split in ("train", "validation", "test")
    }


def read_all_rows(dataset):
    return [row for rows in read_rows_by_split(dataset).values() for row in rows]
