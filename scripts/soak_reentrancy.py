"""Run generated programs whose finalizers and signal handlers call the emulator. The tests run a slice of them."""

import argparse
import concurrent.futures
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import reentrant

import emu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="how many programs run at once")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.programs)
    failed = finalizers = handlers = 0
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for seed, future in [(seed, pool.submit(reentrant.run, seed)) for seed in seeds]:
            try:
                counts = future.result()
            except emu.EmuError as error:
                failed += 1
                print(f"seed {seed}: {error}", flush=True)
            else:
                finalizers += counts[0]
                handlers += counts[1]
    print(f"{failed} of {len(seeds)} programs failed; {finalizers} finalizers and {handlers} handlers ran")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
