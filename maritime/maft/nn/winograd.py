"""Winograd's F(4 x 4, 3 x 3) convolution, which needs a quarter of the multiplications.

From "Fast Algorithms for Convolutional Neural Networks" (Lavin and Gray, 2016). cuDNN has it, but
oneDNN's x86 convolutions are direct. Its float32 error is about 1e-5 of the outputs' magnitude.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

TILE_SIZE = 4

# The paper's B^T, G and A^T. Their Kronecker squares transform both axes in one matmul.
_INPUT_TRANSFORM, _WEIGHT_TRANSFORM, _OUTPUT_TRANSFORM = (
    torch.kron(matrix, matrix)
    for matrix in (
        torch.tensor(rows, dtype=torch.float64)
        for rows in (
            [
                [4, 0, -5, 0, 1, 0],
                [0, -4, -4, 1, 1, 0],
                [0, 4, -4, -1, 1, 0],
                [0, -2, -1, 2, 1, 0],
                [0, 2, -1, -2, 1, 0],
                [0, 4, 0, -5, 0, 1],
            ],
            [
                [1 / 4, 0, 0],
                [-1 / 6, -1 / 6, -1 / 6],
                [-1 / 6, 1 / 6, -1 / 6],
                [1 / 24, 1 / 12, 1 / 6],
                [1 / 24, -1 / 12, 1 / 6],
                [0, 0, 1],
            ],
            [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
        )
    )
)

# Images are processed in chunks, so that intermediates stay in cache.
_TILES_PER_THREAD = 192


class WinogradConv(torch.autograd.Function):
    """`conv2d(feature_maps, weight, padding=1)` for a 3 x 3 `weight`, in channels-last order."""

    @staticmethod
    def forward(context: Any, feature_maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(feature_maps, weight)
        images, filters = feature_maps.permute(0, 2, 3, 1), _transform_weight(weight)
        outputs = images.new_empty(*images.shape[:3], len(weight))
        for chunk, output in _split_images(images, outputs):
            tiles = _apply_transform(_OUTPUT_TRANSFORM, _transform_images(chunk) @ filters.mT)
            grid = tiles.view(TILE_SIZE, TILE_SIZE, len(chunk), *_count_tiles(chunk), -1)
            if chunk.shape[1] % TILE_SIZE or chunk.shape[2] % TILE_SIZE:
                padded = grid.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
                output.copy_(padded[:, : chunk.shape[1], : chunk.shape[2]])
            else:
                _view_tiles(output, TILE_SIZE).copy_(grid)
        return outputs.permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        # The transformed images are recomputed: they are 2.25 times the size of `feature_maps`.
        feature_maps, weight = context.saved_tensors
        images, filters = feature_maps.permute(0, 2, 3, 1), _transform_weight(weight)
        image_gradient, filter_gradient = images.new_empty(images.shape), torch.empty_like(filters)
        chunks = _split_images(images, gradient.permute(0, 2, 3, 1), image_gradient)
        for index, (chunk, output_gradient, chunk_gradient) in enumerate(chunks):
            tiles = _extract_tiles(output_gradient, border=0)
            product_gradient = _apply_transform(_OUTPUT_TRANSFORM.T, tiles)
            filter_gradient.baddbmm_(
                product_gradient.mT, _transform_images(chunk), beta=min(index, 1)
            )
            tiles = _apply_transform(_INPUT_TRANSFORM.T, product_gradient @ filters)
            _sum_overlapping_tiles(tiles, chunk_gradient)
        taps = _apply_transform(_WEIGHT_TRANSFORM.T, filter_gradient).unflatten(0, (3, 3))
        weight_gradient = torch.empty_like(weight).copy_(taps.permute(2, 3, 0, 1))
        return image_gradient.permute(0, 3, 1, 2), weight_gradient


def _apply_transform(transform: Tensor, tiles: Tensor) -> Tensor:
    """Multiply the first axis of `tiles` by `transform`."""
    return (transform.to(tiles.dtype) @ tiles.flatten(1)).unflatten(1, tiles.shape[1:])


def _transform_weight(weight: Tensor) -> Tensor:
    """Return [36, output channel, input channel]."""
    return _apply_transform(_WEIGHT_TRANSFORM, weight.permute(2, 3, 0, 1).flatten(0, 1))


def _transform_images(images: Tensor) -> Tensor:
    """Return [36, tile, channel] for `images` [image, y, x, channel]."""
    return _apply_transform(_INPUT_TRANSFORM, _extract_tiles(images, border=1))


def _count_tiles(images: Tensor) -> list[int]:
    return [math.ceil(side / TILE_SIZE) for side in images.shape[1:3]]


def _split_images(*tensors: Tensor) -> zip[tuple[Tensor, ...]]:
    tile_count = len(tensors[0]) * math.prod(_count_tiles(tensors[0]))
    chunk_size = _TILES_PER_THREAD * torch.get_num_threads()
    chunk_count = min(len(tensors[0]), max(1, tile_count // chunk_size))
    return zip(*(tensor.tensor_split(chunk_count) for tensor in tensors), strict=True)


def _view_tiles(images: Tensor, size: int) -> Tensor:
    """Return the view [y in tile, x in tile, image, tile row, tile column, channel]."""
    return images.unfold(1, size, TILE_SIZE).unfold(2, size, TILE_SIZE).permute(4, 5, 0, 1, 2, 3)


def _extract_tiles(images: Tensor, border: int) -> Tensor:
    """Return [pixel in tile, tile, channel]. Tiles include a `border`, and are zero-padded."""
    bottom, right = (border + -side % TILE_SIZE for side in images.shape[1:3])
    if bottom or right:
        images = functional.pad(images, (0, 0, border, right, border, bottom))
    size = TILE_SIZE + 2 * border
    return _view_tiles(images, size).reshape(size * size, -1, images.shape[-1])


def _sum_overlapping_tiles(tiles: Tensor, images: Tensor) -> None:
    """The adjoint of `_extract_tiles` with `border` 1. Writes the result to `images`."""
    image_count, height, width, channel_count = images.shape
    sides = [count * TILE_SIZE + 2 for count in _count_tiles(images)]
    padded = images.new_zeros(image_count, *sides, channel_count)
    target = _view_tiles(padded, TILE_SIZE + 2)
    source = tiles.view(target.shape)
    # Within each of these four regions, no two tiles overlap.
    for rows in (slice(TILE_SIZE), slice(TILE_SIZE, None)):
        for columns in (slice(TILE_SIZE), slice(TILE_SIZE, None)):
            target[rows, columns].add_(source[rows, columns])
    images.copy_(padded[:, 1 : height + 1, 1 : width + 1])
