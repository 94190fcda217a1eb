"""Kills each script 20 times at random moments, and checks that it ends as an unbroken run does.

    python tests/drill.py [SEED]

It takes several minutes, so the tests have a short form of it. Every other kill comes in the middle of a write.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from helpers import finished, start, write_tetrominoes
from test_runs import TINY, checkpoint, flags, log, wait_for_a_save


def drill(script, root, steps=1000):
    records, whole, broken = write_tetrominoes(root / "scenes", 24), root / "whole", root / "a broken run"
    cache = {"XDG_CACHE_HOME": str(root / "cache")}  # so that kills also meet the conversion
    stops = []
    for kill in range(20):
        left_over = set(broken.rglob(".*.tmp"))
        process = start(*flags(script, records, broken, steps), env=cache)
        if goes_on := kill % 4 > 1:
            wait_for_a_save(process, broken)
        if kill % 2:
            ending = random.choice(["png", "csv", "pt", "pt"])
            while process.poll() is None and not set(broken.rglob(f".*.{ending}.*.tmp")) - left_over:
                time.sleep(0.0002)
        else:
            time.sleep(random.uniform(0, 0.5 if goes_on else 4))
        assert process.poll() is None, f"it ended before kill {kill + 1}: {process.communicate()}"
        process.kill()
        process.communicate()
        stops.append(checkpoint(broken)["step"] if (broken / "checkpoint.pt").exists() else 0)
    assert stops == sorted(stops) and len(set(stops)) > 10
    for out in broken, whole:
        finished(start(*flags(script, records, out, steps), env=cache))
    torch.testing.assert_close(checkpoint(broken)["model"], checkpoint(whole)["model"], rtol=0, atol=0)
    assert log(broken) == log(whole) and (broken / "results.json").read_text() == (whole / "results.json").read_text()
    assert not list(broken.rglob(".*.tmp"))
    print(f"{script} is bit-equal after kills that left it at steps {stops}")


if __name__ == "__main__":
    random.seed(sys.argv[1] if sys.argv[1:] else 0)
    for script in TINY:
        with tempfile.TemporaryDirectory() as root:
            drill(script, Path(root))
