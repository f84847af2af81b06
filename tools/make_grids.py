#!/usr/bin/env python3
"""Write src/formats/grid_points.h, the code books of GGUF's IQ1, IQ2 and IQ3 types, from the `gguf` package."""

from pathlib import Path

from gguf import quants

OUTPUT = Path(__file__).resolve().parent.parent / "src/formats/grid_points.h"
PER_LINE = 14
HEAD = """\
// Written by tools/make_grids.py. These code books are part of the GGUF format. They come from ggml, by way of the
// `gguf` package (MIT licence, copyright 2023 Georgi Gerganov).
#pragma once

#include <cstdint>

namespace outrider {

// A point names the magnitude of each of its columns, the first in the lowest bits: 8 of 2 bits in the IQ2 books,
// and 4 of 4 bits in the IQ3 books. The IQ1 book has 8 of 2 bits, each the column's value plus 1.
// clang-format off
inline constexpr std::uint16_t kGridPoints[] = {
"""
TAIL = """\
};
// clang-format on

}  // namespace outrider
"""


def main() -> None:
    lines = []
    for kind in (quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S, quants.IQ1_S):
        kind.init_grid()
        assert kind.grid is not None
        magnitudes, bits = list(kind.grid_map), 16 // kind.grid_shape[1]
        points = [sum(magnitudes.index(v) << bits * i for i, v in enumerate(point)) for point in kind.grid[0, 0]]
        lines.append(f"  // {kind.__name__}\n")
        for at in range(0, len(points), PER_LINE):
            lines.append("  " + " ".join(f"{point:#06x}," for point in points[at : at + PER_LINE]) + "\n")
    OUTPUT.write_text(HEAD + "".join(lines) + TAIL, encoding="utf-8")


if __name__ == "__main__":
    main()
