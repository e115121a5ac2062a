"""Running seeds, one batch at a time."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

import jaxbellman as jb
from tests.trust import undiscounted
from tests.trust.checks import Failure, check_solution
from tests.trust.generators import generate_inputs
from tests.trust.programs import BATCH_SIZE, get_program, run_compiled, run_eagerly


class Outcome(NamedTuple):
    """The result for one seed. `kind` is "converged", "refused", or the kind of a failure."""

    seed: int
    kind: str
    details: str = ""

    @property
    def is_failure(self):
        return self.kind not in ("converged", "refused")


def run_seeds(seeds):
    """Yield the `Outcome` of each of the ascending `seeds`."""
    for index, group in groupby(seeds, lambda seed: seed // BATCH_SIZE):
        batch = _Batch(index)
        for seed in group:
            try:
                yield Outcome(seed, batch.check(seed))
            except Failure as failure:
                kind, details = failure.args
                yield Outcome(
                    seed, kind, f"{batch.descriptions.get(seed, 'plain call')}: {details}"
                )
            except Exception as error:
                yield Outcome(seed, "exception", f"{type(error).__name__}: {error}")


class _Batch:
    """The seeds of one call. All of them are solved, so that a seed alone gives the same result."""

    def __init__(self, index):
        self.seeds = range(index * BATCH_SIZE, (index + 1) * BATCH_SIZE)
        self.program, self.descriptions, self.results = get_program(self.seeds[0]), {}, None
        self.inputs = {}
        if self.program.criterion not in undiscounted.CHECKS:
            for seed in self.seeds:
                self.inputs[seed], self.descriptions[seed] = generate_inputs(self.program, seed)

    def check(self, seed):
        program = self.program
        if program.criterion in undiscounted.CHECKS:
            return undiscounted.CHECKS[program.criterion](program, np.random.default_rng(seed))
        if program.mode == "eager":
            try:
                result = run_eagerly(program, self.inputs[seed]), None
            except (jb.ModelError, jb.ConvergenceError) as error:
                result = error, None
        else:
            self.results = self.results or run_compiled(program, [*self.inputs.values()])
            result = self.results[self.seeds.index(seed)]
        return check_solution(program, self.inputs[seed], *result)
