"""Check random models against independent references.

A failure is a false bound, a wrong derivative, a refusal of a well-conditioned model, a policy or
value that is inaccurate on some state's own scale, or a runaway iteration count.
Rerun the seed of a failure with `python -m tests.trust 1 --start SEED`.
"""

import argparse
import os
import sys
import time
from collections import Counter

lazy from tests.trust.programs import PROGRAMS, get_program
lazy from tests.trust.run import run_seeds


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.trust", description=__doc__)
    parser.add_argument("count", type=int, help="the number of consecutive seeds")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--shards", type=int, default=1, help="the number of processes of a run")
    parser.add_argument("--shard", type=int, default=0, help="this process's index, from 0")
    parser.add_argument("--match", default="", help="run only programs whose name contains this")
    arguments = parser.parse_args()
    if not 0 <= arguments.shard < arguments.shards:
        parser.error(f"--shard must be from 0 to {arguments.shards - 1}")
    return arguments


def main():
    arguments, totals, failure_count = parse_arguments(), Counter(), 0
    # The references factor small matrices, for which threads only add contention.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    seeds = range(arguments.start, arguments.start + arguments.count)
    # Shards divide the programs and not the seeds, so that each program is compiled once.
    for program in PROGRAMS[arguments.shard :: arguments.shards]:
        if arguments.match not in str(program):
            continue
        counts, start_time = Counter(), time.process_time()
        for outcome in run_seeds(seed for seed in seeds if get_program(seed) == program):
            counts[outcome.kind] += 1
            if outcome.is_failure:
                failure_count += 1
                print(f"FAILED seed {outcome.seed}: {outcome.kind} [{program}] {outcome.details}")
        if counts:
            seconds = time.process_time() - start_time
            print(f"{program}: {dict(counts)} in {seconds:.1f} s of CPU time", flush=True)
        totals += counts
    print(f"{totals.total()} models, {failure_count} failures: {dict(totals)}")
    return failure_count > 0


if __name__ == "__main__":
    sys.exit(main())
