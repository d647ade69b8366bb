"""Saves a contact sheet with a signature, so that a later sheet may replace it."""

from collections.abc import Callable
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tidetune.core.errors import InputError
from tidetune.core.utils.output_files import check_output_file
from tidetune.storage.datasets.reader import Dataset

_SIGNATURE = b"tidetune contact sheet"
_IMAGE_PREFIXES = (b"\x89PNG", b"\xff\xd8")


def write_sheet_file(
    path: Path, dataset: Dataset, draw_sheet: Callable[[Dataset], Image.Image], overwrite: bool
) -> None:
    """The suffix of `path` selects the image format. An unknown suffix selects PNG."""
    check_output_file(path, overwrite, _is_sheet, [dataset.uri])
    sheet, metadata = draw_sheet(dataset), PngInfo()
    metadata.add_text("Software", _SIGNATURE)
    image_format = Image.registered_extensions().get(path.suffix.lower(), "PNG")
    try:
        sheet.save(path, image_format, pnginfo=metadata, comment=_SIGNATURE)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"The contact sheet cannot be saved as {path} ({error}). "
            "Give a .png or .jpg file in an existing directory."
        ) from error


def _is_sheet(header: bytes) -> bool:
    return header.startswith(_IMAGE_PREFIXES) and _SIGNATURE in header
