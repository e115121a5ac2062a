"""Policy iteration for the total reward, among the policies that terminate."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxbellman.graph.components import find_recurrent_classes, find_shortest_paths
from jaxbellman.linalg.host import LinearSolver, refine_solution
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
from jaxbellman.solvers.host import (
    Policy,
    RowVector,
    Scores,
    StateVector,
    build_generator,
    compute_magnitudes,
    improve_policy,
    iterate_policies,
)
from jaxbellman.solvers.total.sweeps import Sweeper

# Keeps I - P of any policy far enough from singular for LU. Refinement removes the bias if the
# policy takes fewer than about 1 / _DAMPING steps, and otherwise gives a partial evaluation.
_DAMPING = 2.0**-46
_SWEEPS_PER_ITERATION = 16


class Improvement(NamedTuple):
    """The last policy that terminates, and its values.

    Attributes:
        cycle: the rows of a recurrent class, if the next policy would have had one.
    """

    values: StateVector
    policy: Policy
    iterations: int
    cycle: Int[np.ndarray, " K"] | None


def find_fastest_policy(table: TransitionTable) -> Policy:
    """A policy that follows shortest paths to an exit, with -1 at states that have none."""
    return find_shortest_paths(table, np.ones(table.num_rows, bool), table.exit_probabilities > 0)


class TotalRewardSolver:
    """Solves for any rewards on one table's graph, and reuses its ordering and factorisation."""

    def __init__(self, table: TransitionTable, try_krylov: bool = True) -> None:
        self.table, self._try_krylov = table, try_krylov
        self._factorised: tuple[Policy, TransitionTable, LinearSolver] | None = None

    @cached_property
    def sweeper(self) -> Sweeper:
        return Sweeper(self.table)

    @property
    def uses_krylov(self) -> bool:
        """False once a Krylov solve has failed, as it would for other policies too."""
        return self._try_krylov if self._factorised is None else self._factorised[2].uses_krylov

    def get_chain(self, policy: Policy) -> tuple[TransitionTable, LinearSolver]:
        """The policy's Markov chain and an approximate inverse of its I - P."""
        if self._factorised is None or not np.array_equal(self._factorised[0], policy):
            chain = self.table.select_rows(policy)
            solver = LinearSolver(build_generator(chain, _DAMPING), self.uses_krylov)
            self._factorised = policy, chain, solver
        return self._factorised[1:]

    def evaluate(
        self, policy: Policy, rewards: StateVector, initial: StateVector | None = None
    ) -> StateVector:
        """The expected total of `rewards`, one for each state, under the policy."""
        chain, solve = self.get_chain(policy)
        chain = chain.with_rewards(rewards, None)
        initial = np.zeros(policy.size) if initial is None else initial
        values = refine_solution(solve, chain.compute_advantages, initial)
        if not solve.uses_krylov:
            return values

        # A Krylov solve spreads the rounding of the largest values over all states. A second
        # refinement sees only the residuals that exceed their own state's rounding.
        floor = abs(rewards[rewards != 0]).min(initial=np.inf)

        def compute_excess(correction: StateVector) -> StateVector:
            residual = chain.compute_advantages(values + correction)
            rounding = 4 * UNIT_ROUNDOFF * (compute_magnitudes(chain, values + correction) + floor)
            return np.where(abs(residual) > rounding, residual, 0)

        return values + refine_solution(solve, compute_excess, np.zeros(policy.size))

    def estimate_durations(self, policy: Policy) -> StateVector:
        """The expected number of steps until the policy terminates, without refinement."""
        return self.get_chain(policy)[1](np.ones(policy.size))

    def find_cycle(self, policy: Policy) -> Int[np.ndarray, " K"] | None:
        """The rows of one recurrent class of the policy, or None if it terminates."""
        classes = find_recurrent_classes(self.get_chain(policy)[0])
        return policy[classes == classes.max()] if classes.max() >= 0 else None

    def improve(
        self,
        rewards: RowVector,
        policy: Policy,
        tolerances: StateVector,
        max_iterations: int,
        initial: StateVector | None = None,
    ) -> Improvement:
        """Improve a terminating policy until no advantage exceeds `tolerances` and rounding."""
        table = self.table.with_rewards(rewards, None)
        values = np.zeros(policy.size) if initial is None else initial
        last = Improvement(values, policy, 0, None)

        def score_rows(values: StateVector) -> Scores:
            rounding = UNIT_ROUNDOFF * compute_magnitudes(table, values)
            margins = tolerances.take(table.states) / 2 + rounding
            return Scores(table.compute_advantages(values), margins)

        def evaluate(policy: Policy) -> tuple[Improvement, Scores | None]:
            nonlocal last, values
            if last.iterations and (cycle := self.find_cycle(policy)) is not None:
                return last._replace(cycle=cycle), None
            values = self.evaluate(policy, rewards.take(policy), values)
            increase = values - last.values
            # True improvements lower no value, so rounding has taken over if they cancel.
            stalled = last.iterations > 0 and not increase.max() > -2 * increase.min()
            last = Improvement(values, policy, last.iterations + 1, None)
            if stalled or np.array_equal(improve_policy(table, policy, score_rows(values)), policy):
                return last, None
            values = self.sweeper.run(rewards, values, tolerances, _SWEEPS_PER_ITERATION)[0]
            return last, score_rows(values)

        return iterate_policies(table, policy, evaluate, max_iterations).evaluation
