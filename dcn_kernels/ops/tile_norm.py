from __future__ import annotations

from torch import Tensor

from dcn_kernels.backends.reference import tile_norm as reference
from dcn_kernels.ops.checks import Pair, check_shape, pair
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape


def _shape(tiles: Tensor, gain: Tensor, shift: Tensor, rows: int, columns: int, eps: float) -> Shape:
    return tiles.shape[0], tiles.shape[1], rows, columns


OP = Op(
    reference.tile_norm,
    (True, False, False),
    _shape,
    examples=[([(2, 2, 16, 16), (2,), (2,)], (12, 20, 1e-5))],
    couples=((0, 1), (0,), ()),
)


def tile_norm(tiles: Tensor, gain: Tensor, shift: Tensor, size: Pair | None = None, eps: float = 1e-5) -> Tensor:
    """Weight norm and resize: `[T, P, R, C], [P], [P] -> [T, P, *size]`.

    Each tile is standardised by its own mean and variance, given its position's gain and shift, and resized like
    `interpolate(tiles, size, mode="bilinear", align_corners=True)`.
    """
    sizes: dict[str, int] = {}
    check_shape("tiles", tiles, "T P R C", sizes)
    check_shape("gain", gain, "P", sizes)
    check_shape("shift", shift, "P", sizes)
    if not eps > 0:
        raise ValueError(f"eps must be positive, got {eps}")
    rows, columns = tiles.shape[2:] if size is None else pair("size", size, 1)
    return run(OP, (rows, columns, float(eps)), tiles=tiles, gain=gain, shift=shift)[0]
