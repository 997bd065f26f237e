"""Diagnose many generated programs on a loaded machine. Run it with the Python that has hccl-emu installed."""

import argparse
import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from generated import complaint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--correct", type=int, default=1000, help="programs that must give no finding")
parser.add_argument("--faulty", type=int, default=300, help="programs with one record removed")
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--jobs", type=int, default=2 * os.cpu_count(), help="how many run at once")
parser.add_argument("--hogs", type=int, default=1, help="busy loops that run beside them")
options = parser.parse_args()

hog = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
hogs = [subprocess.Popen([sys.executable, "-c", hog]) for _ in range(options.hogs)]
wrong = 0
try:
    for faulty, count in ((True, options.faulty), (False, options.correct)):
        seeds = range(options.first_seed, options.first_seed + count)
        with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
            before = wrong
            for text in filter(None, pool.map(complaint, seeds, [faulty] * count)):
                wrong += 1
                print(text, flush=True)
        print(f"{count} {'faulty' if faulty else 'correct'} programs, {wrong - before} diagnosed wrongly", flush=True)
finally:
    for process in hogs:
        process.kill()
        process.wait()
sys.exit(bool(wrong))
