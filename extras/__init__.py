"""The rest of Learning to Compose: its SLATE+ baseline, and its variants for real photos."""

import sys
from pathlib import Path

if sys.argv[:1] == ["-m"]:  # `python -m` looks in the working folder first, which may have a `data` of its own
    sys.path.insert(0, str(Path(__file__).parents[1]))
