"""Every block size, in one table. None has been tuned on a GPU.

A launch takes the first of its op's tiles that covers its sizes. A tile may also set Triton's `num_warps`,
`num_stages` and `maxnreg`. Without the last, the assembler may spill a few registers to fit in one more program.
"""

Tile = dict[str, int]

TILES: dict[str, tuple[Tile, ...]] = {
    "activation": ({"BLOCK": 1024},),
    "attention": ({"BLOCK": 32, "BLOCK_E": 32, "num_stages": 1}, {"BLOCK": 32, "BLOCK_E": 64, "num_stages": 1}),
    "capsule_route": (
        {"BLOCK_F": 4, "BLOCK_PIXELS": 128, "BLOCK_C": 4, "num_warps": 8},
        {"BLOCK_F": 2, "BLOCK_PIXELS": 16, "BLOCK_C": 32, "num_warps": 8, "maxnreg": 255},
        {"BLOCK_F": 4, "BLOCK_PIXELS": 16, "BLOCK_C": 32, "num_warps": 8},
        {"BLOCK_F": 8, "BLOCK_PIXELS": 8, "BLOCK_C": 32, "num_warps": 8},
        {"BLOCK_F": 16, "BLOCK_PIXELS": 8, "BLOCK_C": 32, "num_warps": 8},
    ),
    "decoder_mix": (
        {"BLOCK_M": 16, "BLOCK_G": 32, "STEP_G": 32, "BLOCK_I": 16},
        {"BLOCK_M": 64, "BLOCK_G": 64, "STEP_G": 32, "BLOCK_I": 16, "num_warps": 8, "num_stages": 1, "maxnreg": 255},
        {"BLOCK_M": 64, "BLOCK_G": 64, "STEP_G": 32, "BLOCK_I": 32, "num_warps": 8, "num_stages": 2},
    ),
    "dropout_mask": ({"BLOCK": 1024},),
    "firing_strengths": ({"BLOCK_HEADS": 16},),
    "grouped_linear": ({"BLOCK_ROWS": 64, "BLOCK": 32, "num_warps": 8, "maxnreg": 255},),
    "parts": ({"BLOCK_PARTS": 32, "BLOCK": 64},),
    "patch_moments": ({"BLOCK_PIXELS": 64, "BLOCK_K": 16}, {"BLOCK_PIXELS": 32, "BLOCK_K": 32}),
    "task_conv2d": (
        {"BLOCK_PIXELS": 16, "BLOCK_O": 64, "BLOCK_K": 32, "maxnreg": 255},
        {"BLOCK_PIXELS": 64, "BLOCK_O": 16, "BLOCK_K": 32},
        {"BLOCK_PIXELS": 64, "BLOCK_O": 64, "BLOCK_K": 16},
        {"BLOCK_PIXELS": 64, "BLOCK_O": 64, "BLOCK_K": 32},
    ),
    "task_layer_norm": ({"BLOCK_ROWS": 8, "BLOCK_D": 128},),
    "task_norm": (
        {"BLOCK_PIXELS": 1024, "BLOCK_C": 1, "num_warps": 4},
        {"BLOCK_PIXELS": 128, "BLOCK_C": 16, "num_warps": 8},
        {"BLOCK_PIXELS": 32, "BLOCK_C": 64, "num_warps": 8},
    ),
    "tile_norm": ({"BLOCK": 256},),
}

PROGRAMS_PER_MULTIPROCESSOR = 4
"""A long sum is shared among programs until the GPU has this many."""

NORM_CHANNELS = 16
"""The channels that a program of `task_norm` takes, unless more share their moments."""

PASSES_PER_LAUNCH = 16
"""More would save launches, and take longer to compile."""


def fit(op: str, **sizes: int) -> Tile:
    """The first tile of `op` that covers `sizes` as far as any does."""
    needs = {name: min(size, max(tile[name] for tile in TILES[op])) for name, size in sizes.items()}
    return next(tile for tile in TILES[op] if all(tile[name] >= need for name, need in needs.items()))
