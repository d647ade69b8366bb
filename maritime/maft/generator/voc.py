"""Read ship photographs with Pascal VOC bounding boxes."""

import hashlib
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree
from PIL import Image

from tidetune.core.errors import InputError
from tidetune.maritime.io.files import find_files
from tidetune.maritime.maft.data.images import UnreadableImageError, read_image
from tidetune.maritime.maft.generator.segmentation import MIN_BOX_PIXELS, extract_sprite

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
MAX_XML_BYTES = 4 * 2**20

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Photograph:
    """The unit of split assignment: boxes in one photograph overlap and share their lighting."""

    digest: str
    box_count: int
    sprites: tuple[Image.Image, ...]


def read_photographs(directory: Path) -> list[Photograph]:
    """Return every annotated image under `directory`, with its extracted sprites."""
    annotations = find_files(directory, [".xml"])
    if not annotations:
        raise InputError(
            f"{directory} contains no Pascal VOC annotations (.xml). "
            "Give --ships the directory that contains both the images and their annotations."
        )
    images = defaultdict(list)
    for path in find_files(directory, IMAGE_SUFFIXES):
        images[path.stem.casefold()].append(path)
    photographs = [_read_photograph(path, images) for path in annotations]
    if not any(photograph.sprites for photograph in photographs):
        raise InputError(
            f"No ship could be extracted from the images in {directory}: a box must be at least "
            f"{MIN_BOX_PIXELS} px long, and stand out from its water. "
            "Give other images, or leave out --ships."
        )
    return photographs


def _read_photograph(annotation: Path, images: dict[str, list[Path]]) -> Photograph:
    root = _parse_annotation(annotation)
    path = _find_image(annotation, root, images)
    try:
        image = read_image(path, channels=3)
    except UnreadableImageError as error:
        raise InputError(f"The image {path} {error}. Replace or remove it.") from error
    boxes = _parse_boxes(annotation, root, image.size)
    sprites = (extract_sprite(image, box) for box in boxes)
    digest = hashlib.sha256(image.tobytes()).hexdigest()
    return Photograph(digest, len(boxes), tuple(s for s in sprites if s is not None))


def _parse_annotation(annotation: Path) -> Element:
    try:
        if annotation.stat().st_size > MAX_XML_BYTES:
            raise _make_annotation_error(
                annotation, f"is larger than the limit of {MAX_XML_BYTES // 2**20} MiB"
            )
        root = ElementTree.parse(annotation).getroot()
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise _make_annotation_error(annotation, f"cannot be read as XML ({error})") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # strip the XML namespace
    if root.tag != "annotation":
        raise _make_annotation_error(
            annotation, f"is not Pascal VOC: its root is <{root.tag}>, not <annotation>"
        )
    return root


def _find_image(annotation: Path, root: Element, images: dict[str, list[Path]]) -> Path:
    # Try the annotation's stem first, because <filename> is stale after files are renamed.
    declared_path = PureWindowsPath(root.findtext("filename", "").strip())
    for stem in (annotation.stem, declared_path.stem, declared_path.name):
        if paths := images.get(stem.casefold()):
            # Prefer the closest path: train/1.xml matches train/1.png, not test/1.png.
            return max(
                paths,
                key=lambda path: (
                    len(os.path.commonpath([path, annotation])),
                    len(set(path.parts) & set(annotation.parts)),
                    path.name == declared_path.name,
                ),
            )
    raise InputError(
        f"There is no image for the annotation {annotation}. "
        "Give --ships the directory that contains both, or remove the annotation."
    )


def _parse_boxes(annotation: Path, root: Element, size: tuple[int, int]) -> list[Box]:
    scale = _compute_scale(annotation, root, size)
    boxes = []
    for number, ship in enumerate(root.findall("object"), start=1):
        corners = [
            _parse_number(
                annotation, ship.findtext(f"bndbox/{edge}"), f"<{edge}> of object {number}"
            )
            for edge in ("xmin", "ymin", "xmax", "ymax")
        ]
        clipped_box = np.clip(np.multiply(corners, scale), 0, size * 2)
        if (clipped_box[2:] < clipped_box[:2]).any() or (
            np.multiply(corners[:2], scale) > size
        ).any():
            raise _make_annotation_error(
                annotation, f"gives object {number} a box that is reversed or off the image"
            )
        left, top, right, bottom = (round(edge) for edge in clipped_box)
        boxes.append((left, top, right, bottom))
    return boxes


def _compute_scale(annotation: Path, root: Element, size: tuple[int, int]) -> float:
    """Return image pixels per annotation pixel: the image may have been resized since labeling."""
    width, height = (
        _parse_number(annotation, root.findtext(f"size/{side}", "").strip() or "0", f"<{side}>")
        for side in ("width", "height")
    )
    if width <= 0 or height <= 0:  # some labeling tools omit <size> or write zeros
        return 1.0
    if not np.isclose(size[0] / width, size[1] / height, rtol=0.05):
        actual_size = f"{size[0]} x {size[1]}"
        raise _make_annotation_error(
            annotation, f"is for an image of {width:g} x {height:g} px, not {actual_size}"
        )
    return size[0] / width


def _parse_number(annotation: Path, text: str | None, name: str) -> float:
    try:
        value = float(text or "")
    except ValueError:
        value = np.nan
    if not np.isfinite(value):
        raise _make_annotation_error(
            annotation, f"has {text or ''!r} as the {name}, which is not a number"
        )
    return value


def _make_annotation_error(annotation: Path, problem: str) -> InputError:
    return InputError(f"The annotation {annotation} {problem}. Correct or remove it.")
