"""Extract a sprite from a bounding box: segment the ship and align its keel with the x axis."""

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter
from scipy import ndimage, spatial

from tidetune.maritime.maft.generator.hulls import SPRITE_LENGTH, build_hull_mask

MIN_BOX_PIXELS = 16
MIN_CONTRAST = 20  # distance from the water color, in 8-bit levels
MIN_ELONGATION, MAX_ELONGATION = 1.5, 15
MIN_COVERAGE = 0.12  # fraction of the box area
MARGIN = 0.12  # water sampled around the box, as a fraction of its length


def extract_sprite(photograph: Image.Image, box: tuple[int, int, int, int]) -> Image.Image | None:
    """Return None if `box` is too small or contains no object with a distinct major axis."""
    left, top, right, bottom = box
    long_side = max(right - left, bottom - top)
    if long_side < MIN_BOX_PIXELS or min(right - left, bottom - top) < long_side / MAX_ELONGATION:
        return None
    scale = SPRITE_LENGTH / long_side
    size = (round((right - left) * scale), round((bottom - top) * scale))
    ship = photograph.resize(size, Image.Resampling.BICUBIC, box)
    water_color = _estimate_water_color(photograph, box, round(MARGIN * long_side))
    mask = _segment_ship(np.linalg.norm(np.asarray(ship) - water_color, axis=-1))
    if mask.mean() < MIN_COVERAGE:
        return None
    mask = _fill_convex_hull(mask)
    y, x = np.nonzero(mask)
    variances, axes = np.linalg.eigh(np.cov(x, y))
    if variances[1] < MIN_ELONGATION**2 * variances[0]:
        return None
    ship.putalpha(Image.fromarray(mask).convert("L"))
    keel_angle = np.degrees(np.arctan2(axes[1, 1], axes[0, 1]))
    return _make_sprite(ship.rotate(keel_angle, Image.Resampling.BICUBIC, expand=True))


def _estimate_water_color(photograph: Image.Image, box: tuple[int, ...], margin: int) -> np.ndarray:
    padded_box = np.clip(np.add(box, [-margin, -margin, margin, margin]), 0, photograph.size * 2)
    pixels = np.asarray(photograph.crop(tuple(padded_box.tolist())))
    return np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)


def _segment_ship(contrast: np.ndarray) -> np.ndarray:
    """Return the largest connected component of the thresholded `contrast`."""
    contrast = ndimage.gaussian_filter(contrast, 2)
    components, _ = ndimage.label(contrast > max(MIN_CONTRAST, 0.3 * np.quantile(contrast, 0.9)))
    areas = np.bincount(components.ravel(), minlength=2)[1:]
    return components == 1 + areas.argmax()


def _fill_convex_hull(mask: np.ndarray) -> np.ndarray:
    """Fill concavities and holes in `mask`: parts of a deck may match the water color."""
    points = np.argwhere(mask)[:, ::-1]
    corners = points[spatial.ConvexHull(points).vertices]
    hull_image = Image.new("1", mask.shape[::-1])
    ImageDraw.Draw(hull_image).polygon(corners.ravel().tolist(), fill=1)
    return np.asarray(hull_image)


def _make_sprite(aligned_image: Image.Image) -> Image.Image:
    """Point the narrower end right, and clip quays and adjacent ships with a hull mask."""
    sprite = aligned_image.crop(aligned_image.getbbox())
    beams = np.asarray(sprite.getchannel("A")).sum(axis=0)
    quarter = len(beams) // 4
    if beams[:quarter].sum() < beams[-quarter:].sum():
        sprite = sprite.transpose(Image.Transpose.ROTATE_180)
    alpha = ImageChops.darker(
        sprite.getchannel("A"), build_hull_mask(sprite.size, bow_fraction=0.2)
    )
    sprite.putalpha(alpha.filter(ImageFilter.GaussianBlur(1)))
    return sprite
