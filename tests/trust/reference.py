"""Reference solutions, which share no code with the package.

Small models use fractions or, at a temperature, 100 decimal digits. Large models use the same
algorithms in `longdouble`, with float64 LU and iterative refinement.
"""

from decimal import Context, Decimal, localcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse import csr_array, eye_array, issparse
from scipy.sparse.linalg import splu

from tests.references import as_fractions, solve_by_elimination
from tests.trust.programs import HORIZON

_MAX_EXACT_STATES = 10
_as_decimals = np.frompyfunc(lambda number: Decimal(float(number)), 1, 1)
_decimal_log = np.frompyfunc(Decimal.ln, 1, 1)


def solve_exactly(chain, right_hand_side):
    """Solve (I - chain) x = `right_hand_side` in fractions or decimals."""
    return solve_by_elimination(np.eye(len(chain), dtype=int) - chain, right_hand_side)


def solve_refined(chain, right_hand_side):
    """Solve (I - chain) x = `right_hand_side` in `longdouble`, for a dense or sparse `chain`."""
    # Neither factorization pivots, so a huge value pollutes no state that cannot reach it.
    if issparse(chain):
        matrix = eye_array(len(right_hand_side)) - chain.astype(float)
        solve = splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve
    else:
        factors = lu_factor(np.eye(len(chain)) - chain.T.astype(float))
        solve = partial(lu_solve, factors, trans=1)
    solution = np.zeros_like(right_hand_side)
    for _ in range(3):
        residual = right_hand_side - solution + chain @ solution
        if scale := abs(residual).max():
            solution += scale * solve((residual / scale).astype(float))
    return solution


class Expected(NamedTuple):
    """A reference solution. For a finite horizon, each array has a leading period axis."""

    values: np.ndarray  # (S,)
    weights: np.ndarray  # (S, A) probabilities of the optimal, or given, policy
    scales: np.ndarray  # (S,) the largest |value| or |reward| that this policy reaches from a state
    step_count: int  # of policy iteration


class Reference:
    """The model of one `Inputs` in extended precision, with exactly normalized rows."""

    def __init__(self, program, inputs):
        probabilities, rewards, discount = inputs.parameters
        self.inputs, self.is_finite = inputs, program.criterion == "finite"
        self.state_count, action_count = rewards.shape
        self.states = np.arange(self.state_count)
        if self.state_count > _MAX_EXACT_STATES:
            self.convert, self.solve_system = np.longdouble, solve_refined
            self.log, self.epsilon = np.log, np.finfo(np.longdouble).eps
        else:
            is_soft = inputs.temperature is not None
            self.convert = _as_decimals if is_soft else as_fractions
            self.solve_system, self.log = solve_exactly, _decimal_log
            self.epsilon = Decimal("1e-90") if is_soft else 0

        self.successors, tangent = inputs.successors, inputs.tangent.probabilities
        if program.form == "factored":
            size = len(probabilities)
            next_x = np.indices(rewards.shape)[1] if self.successors is None else self.successors
            self.successors = next_x[..., None] * size + np.arange(size)
            probabilities, tangent = (
                array[self.states % size, None].repeat(action_count, 1)
                for array in (probabilities, tangent)
            )
        self.terminal = np.zeros(len(rewards), bool) if inputs.terminal is None else inputs.terminal
        is_terminal = self.terminal[:, None]
        self.available = np.where(is_terminal, np.arange(action_count) == 0, rewards > -np.inf)
        self.has_reward = self.available & ~is_terminal
        self.rewards = self.convert(np.where(self.has_reward, rewards, 0))
        self.discount = self.convert(np.where(self.terminal, 0, discount))[:, None]
        rows = self.convert(probabilities)
        self.totals = rows.sum(-1, keepdims=True)
        self.rows, self.row_tangent = rows / self.totals, tangent

    @staticmethod
    def use_precision():
        """Return the context manager in which to call the methods of a soft model."""
        return localcontext(Context(prec=100))

    def compute_expectation(self, values, rows=None):
        """Return the (S, A) products of `rows`, by default the transitions, with `values`."""
        rows = self.rows if rows is None else rows
        return (
            rows @ values if self.successors is None else (rows * values[self.successors]).sum(-1)
        )

    def compute_q_values(self, values):
        return self.rewards + self.discount * self.compute_expectation(values)

    def compute_effective_horizon(self):
        """Return an upper bound on the expected discounted step count of any policy."""
        if self.is_finite:
            return HORIZON
        if self.discount.max() < 1:
            return float(1 / (1 - self.discount.max()))
        continuation = self.discount * self.compute_expectation(self.convert(~self.terminal))
        return float(1 / (1 - continuation[self.available].max()))

    def to_weights(self, actions):
        """Return the one-hot (..., S, A) probabilities of `actions`, with action 0 if terminal."""
        return np.eye(self.rewards.shape[1], dtype=int)[np.where(self.terminal, 0, actions)]

    def build_chain(self, weights):
        """Return the discounted (S, S) transition matrix of the policy with these `weights`."""
        states, actions = np.nonzero(weights)
        entries = (self.discount * weights)[states, actions, None] * self.rows[states, actions]
        if self.successors is None:
            return np.add.reduceat(entries, np.searchsorted(states, self.states))
        shape = self.state_count, self.state_count
        indices = states.repeat(entries.shape[1]), self.successors[states, actions].ravel()
        if entries.dtype != object:
            return csr_array((entries.ravel(), indices), shape)
        chain = self.convert(np.zeros(shape))
        np.add.at(chain, indices, entries.ravel())
        return chain

    def evaluate(self, weights, rewards, terminal_values=None):
        """Return the values of a policy under (S, A) `rewards`, or (H, S, A) for a horizon."""
        if not self.is_finite:
            return self.solve_system(self.build_chain(weights), (weights * rewards).sum(1))
        zeros = self.convert(np.zeros(self.state_count))
        values = [zeros if terminal_values is None else terminal_values]
        rewards = np.broadcast_to(rewards, weights.shape)
        for period in reversed(range(HORIZON)):
            q = rewards[period] + self.discount * self.compute_expectation(values[0])
            values.insert(0, (weights[period] * q).sum(1))
        return np.array(values)

    def solve(self):
        """Return the `Expected` solution of the model's criterion."""
        if self.is_finite:
            return self._solve_finite()
        if self.inputs.policy is not None:
            policy = self.convert(
                np.where(self.terminal[:, None], self.available, self.inputs.policy)
            )
            weights = policy / policy.sum(1, keepdims=True)
            values, step_count = self.evaluate(weights, self.rewards), 1
        elif self.inputs.temperature is not None:
            values, weights, step_count = self._solve_soft()
        else:
            values, weights, step_count = self._solve_hard()
        scales = self._get_magnitudes(values, weights)
        # Iterative refinement leaves a residue of this size where the value is exactly 0.
        scales[scales < 1e6 * float(self.epsilon) ** 2 * scales.max()] = 0
        edges = (self.build_chain(weights * (weights.astype(float) > 1e-30)) != 0).nonzero()
        for _ in self.states:
            previous, scales = scales, _propagate_maximum(edges, scales, scales)
            if (scales == previous).all():
                break
        return Expected(values, weights, scales, step_count)

    def _get_magnitudes(self, values, weights):
        collected = (weights * abs(self.rewards)).sum(1)
        entropy_scale = float(self.inputs.temperature or 0) * ~self.terminal
        return np.maximum(abs(values), collected).astype(float) + entropy_scale

    def _select_actions(self, q):
        return np.where(self.available, q, -np.inf).argmax(1)

    def _solve_hard(self):
        """Run Howard's policy iteration from the myopic policy."""
        actions, step_count = self._select_actions(self.rewards), 0
        while True:
            weights, step_count = self.to_weights(actions), step_count + 1
            values = self.evaluate(weights, self.rewards)
            q = self.compute_q_values(values)
            best = self._select_actions(q)
            margin = 0
            if self.epsilon:
                magnitudes = abs(self.rewards) + self.discount * self.compute_expectation(
                    abs(values)
                )
                margin = 16 * self.epsilon * magnitudes[self.states, actions]
            improvable = q[self.states, best] > q[self.states, actions] + margin
            if not improvable.any() or step_count > 2 * self.state_count + 20:
                return values, weights, step_count
            actions = np.where(improvable, best, actions)

    def _solve_soft(self):
        """Run Newton's method on the soft Bellman residual."""
        temperature = self.convert(self.inputs.temperature)
        values = self.convert(np.zeros(self.state_count))
        for step_count in range(1, 200):
            q = self.compute_q_values(values)
            largest = q[self.states, self._select_actions(q)]
            exponents = np.where(self.available, q - largest[:, None], 0 * q) / temperature
            weights = np.exp(exponents) * self.available.astype(int)
            totals = weights.sum(1)
            weights = weights / totals[:, None]
            residual = largest + temperature * self.log(totals) - values
            magnitudes = temperature + abs(values) + (weights * abs(self.rewards)).sum(1)
            magnitudes += (weights * self.compute_expectation(abs(values))).sum(1)
            values = values + self.evaluate(weights, residual[:, None])
            if (abs(residual) <= 64 * self.epsilon * magnitudes).all():
                return values, weights, step_count
        raise ArithmeticError("The reference for a soft model did not converge.")

    def _solve_finite(self):
        """Run backward induction."""
        values, weights = [self.convert(self.inputs.terminal_values)], []
        scales = [abs(values[0]).astype(float)]
        for _ in range(HORIZON):
            q = self.compute_q_values(values[0])
            weights.insert(0, self.to_weights(self._select_actions(q)))
            values.insert(0, (weights[0] * q).sum(1))
            edges = (self.build_chain(weights[0]) != 0).nonzero()
            magnitudes = self._get_magnitudes(values[0], weights[0])
            scales.insert(0, _propagate_maximum(edges, scales[0], magnitudes))
        return Expected(np.array(values), np.array(weights), np.array(scales), HORIZON)

    def differentiate(self, values, weights):
        """Return the JVP of a policy's `values`, and the same with each term's absolute value."""
        if self.is_finite:
            terms = np.array([self._differentiate_q(row) for row in values[1:]]).swapaxes(0, 1)
        else:
            terms = self._differentiate_q(values)
        return [self.evaluate(weights, rewards) for rewards in terms]

    def _differentiate_q(self, values):
        """Return the tangent of Q at fixed `values`, and the magnitude of its terms."""
        _, rewards, discount = self.inputs.tangent
        rewards = self.convert(rewards * self.has_reward)
        discount = self.convert(np.where(self.terminal, 0, discount))[:, None]
        if not (discount.any() or self.row_tangent.any()):
            return rewards, abs(rewards)
        rows = self.convert(self.row_tangent) / self.totals
        expected, row_sums = self.compute_expectation(values), rows.sum(-1)
        from_rows = self.discount * (self.compute_expectation(values, rows) - row_sums * expected)
        magnitude = (discount + self.discount * row_sums) * self.compute_expectation(abs(values))
        return discount * expected + from_rows, magnitude


def _propagate_maximum(edges, successor_values, own_values):
    """Return the maximum of each state's own value and of its successors' in the graph `edges`."""
    result, (sources, targets) = own_values.copy(), edges
    np.maximum.at(result, sources, successor_values[targets])
    return result
