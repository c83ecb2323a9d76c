"""Writes the codebooks from the gguf package: pip install gguf && python extract.py"""

from pathlib import Path

import numpy as np
from gguf import quants

GRIDS = {
    "iq3_s": quants.IQ3_S,
    "iq3_xxs": quants.IQ3_XXS,
    "iq2_s": quants.IQ2_S,
    "iq2_xs": quants.IQ2_XS,
    "iq2_xxs": quants.IQ2_XXS,
    "iq1": quants.IQ1_S,
}


def main() -> None:
    folder = Path(__file__).parent
    np.array(quants.IQ4_NL.kvalues, dtype=np.int8).tofile(folder / "iq4.i8")
    for name, format in GRIDS.items():
        format.init_grid()
        np.asarray(format.grid).astype(np.int8).tofile(folder / f"{name}.i8")


if __name__ == "__main__":
    main()
