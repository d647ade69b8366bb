import numpy as np
import pytest
from PIL import Image

from tests.maritime.maft.assets import build_annotation, write_photograph
from tidetune.core.errors import InputError
from tidetune.maritime.maft.generator.voc import MAX_XML_BYTES, read_photographs


@pytest.fixture
def voc_directory(tmp_path):
    write_photograph(tmp_path, "photo")
    return tmp_path


def read_single_sprite(voc_directory):
    (photograph,) = read_photographs(voc_directory)
    (sprite,) = photograph.sprites
    return sprite


def test_sprite_is_segmented_with_bow_to_right(voc_directory):
    sprite = read_single_sprite(voc_directory)
    pixels = np.asarray(sprite)
    is_opaque = pixels[..., 3] > 200
    assert sprite.width > 3 * sprite.height
    assert (pixels[is_opaque][:, 0] > 120).mean() > 0.85
    beams = is_opaque.sum(axis=0)
    assert beams[-len(beams) // 4 :].mean() < 0.7 * beams[: len(beams) // 4].mean()


@pytest.mark.parametrize(
    "content",
    [
        build_annotation(box=("30.0", " 20 ", "1.1e2", "70")).encode(),
        build_annotation(box=(60, 40, 220, 140), size=(320, 200)).encode(),
        build_annotation(size=(0, 0), filename="C:\\labels\\stale.jpg").encode(),
        build_annotation().replace("<annotation>", '<Annotation xmlns="urn:voc">')[:-13].encode()
        + b"</Annotation>",
        build_annotation().encode("utf-8-sig"),
        build_annotation().encode("utf-16"),
    ],
    ids=["decimals", "resized image", "no size", "namespace", "byte order mark", "utf-16"],
)
def test_equivalent_annotations_give_same_sprite(voc_directory, content):
    expected = read_single_sprite(voc_directory)
    (voc_directory / "photo.xml").write_bytes(content)
    (voc_directory / "._photo.xml").write_bytes(b"\0\5\26\7")
    assert read_single_sprite(voc_directory) == expected


def test_annotation_matches_image_in_same_subset(tmp_path):
    for shade, subset in enumerate(("test", "train")):
        write_photograph(tmp_path / "images" / subset, "1", shade)
        (tmp_path / "labels" / subset).mkdir(parents=True)
        (tmp_path / "images" / subset / "1.xml").rename(tmp_path / "labels" / subset / "1.xml")
    assert len({photograph.digest for photograph in read_photographs(tmp_path)}) == 2


def test_digest_is_independent_of_image_format(voc_directory):
    Image.open(voc_directory / "photo.png").convert("RGBA").save(voc_directory / "copy.tif")
    (voc_directory / "copy.xml").write_text(build_annotation())
    first, second = read_photographs(voc_directory)
    assert first.digest == second.digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_annotation()[:-20], "photo.xml cannot be read as XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "cannot be read as XML"),
        ("<svg/>", "not Pascal VOC"),
        (build_annotation() + " " * MAX_XML_BYTES, "limit of 4 MiB"),
        (build_annotation(box=(30, "ten", 110, 70)), "'ten' as the <ymin> of object 1"),
        (build_annotation(box=(30, "nan", 110, 70)), "not a number"),
        (build_annotation(box=(110, 20, 30, 70)), "reversed or off the image"),
        (build_annotation(box=(300, 20, 400, 70)), "reversed or off the image"),
        (build_annotation(size=(100, 160)), "100 x 160 px, not 160 x 100"),
        (build_annotation(box=(30, 20, 38, 26)), "at least 16 px"),
        (build_annotation(box=(115, 5, 155, 30)), "stand out from its water"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_annotation_raises_input_error(voc_directory, content, message):
    (voc_directory / "photo.xml").write_text(content)
    with pytest.raises(InputError, match=message):
        read_photographs(voc_directory)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "no image for the annotation"),
        (lambda path: path.write_text("text"), "photo.png is not in a known image format"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "photo.png cannot be read"),
        (lambda path: Image.new("1", (8000, 8000)).save(path), "limit of 50,000,000 pixels"),
    ],
)
def test_invalid_image_raises_input_error(voc_directory, corrupt_file, message):
    corrupt_file(voc_directory / "photo.png")
    with pytest.raises(InputError, match=message):
        read_photographs(voc_directory)


def test_ssdd_directory_layout_is_supported(shared_data):
    assert len(read_photographs(shared_data / "sar/ssdd_voc")) == 4
