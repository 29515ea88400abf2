"""The codebook that `blocks.h` needs, from the gguf package."""

import gguf
import numpy as np
from numpy.typing import NDArray


def iq2_xxs_grid() -> NDArray[np.uint8]:
    """[256, 8] magnitudes."""
    gguf.quants.IQ2_XXS.init_grid()
    return np.asarray(gguf.quants.IQ2_XXS.grid, np.uint8).reshape(256, 8)
