"""Two run-length codes for binary masks. In both, runs alternate and the first is of zeros."""

import numpy as np


def expand(runs: list[int], pixels: int) -> np.ndarray:
    if sum(runs) != pixels or min(runs) < 0:
        raise ValueError(f"a mask's runs do not add up to its {pixels:,} pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def coco(counts: str | list[int], height: int, width: int) -> np.ndarray:
    """COCO's code, which PTR uses: column by column, as a list of runs or packed into a string."""
    return expand(unpack(counts) if isinstance(counts, str) else counts, height * width).reshape(width, height).T


def unpack(text: str) -> list[int]:
    """Each character, less 48, has 5 bits of a number, low ones first, and a bit for "more follow"."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or shift > 30:
            raise ValueError("a mask's run-length string is malformed")
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= (code >> 4) << shift  # the last data bit is the sign
            # From the fourth on, a run is stored as its difference from the last run of its kind.
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    if shift:
        raise ValueError("a mask's run-length string ends inside a number")
    return runs


def decimal(text: str, height: int, width: int) -> np.ndarray:
    """Super-CLEVR's code: row by row, as numbers between commas."""
    return expand([int(run) for run in text.split(",")], height * width).reshape(height, width)
