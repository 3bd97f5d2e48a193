"""Runs random programs until the time is up, and exits with 1 if any went wrong."""

import argparse
import itertools
import sys
import time
import traceback
import warnings

import torch._functorch.config

from fuzz.dense import check_dense
from fuzz.programs import MODES, check
from fuzz.writes import check_writes

KINDS = {"programs": check, "writes": check_writes, "dense": check_dense}


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="shared equally by the kinds and modes")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--first", type=int, default=int(time.time()), help="the seed to start from")
    parser.add_argument("--seeds", nargs="+", type=int, help="run just these")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse (... tensor support|invariant checks)|.*complex operators")
    torch._functorch.config.error_on_custom_op_aliasing = True
    failures, runs = 0, list(itertools.product(options.kinds, options.modes))
    for kind, mode in runs:
        deadline, count = time.monotonic() + 60 * options.minutes / len(runs), 0
        for seed in options.seeds or range(options.first, sys.maxsize):
            try:
                KINDS[kind](mode, seed, options.device)
            except Exception:
                failures += 1
                print(
                    f"FAILED: --kinds {kind} --modes {mode} --seeds {seed}\n{traceback.format_exc()}",
                    flush=True,
                )
            count += 1
            if time.monotonic() > deadline:
                break
        print(f"{mode}: {count:,} {kind} from seed {seed - count + 1}", flush=True)
    print(f"{failures} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
