"""Import a CSV manifest of images, recordings and AIS values as a MAFT dataset."""

from tidetune.maritime.maft.importer.inference_data import import_inference_data
from tidetune.maritime.maft.importer.pipeline import import_manifest

__all__ = ["import_inference_data", "import_manifest"]
