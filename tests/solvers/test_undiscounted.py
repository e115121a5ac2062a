"""`solve` and `evaluate` at a discount of 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import spsolve

import jaxbellman as jb
from experiments.benchmark import families
from tests import forms
from tests import references_undiscounted as reference


def assert_certified(solution, expected):
    assert solution.converged
    assert np.max(np.abs(np.asarray(solution.values) - expected)) <= solution.error_bound + 1e-15


def build_absorbing_choice(stay, leave, form=forms.dense):
    """State 0 stays or leaves for state 1, which is absorbing with reward 0."""
    transitions = np.array([[[1.0, 0], [0, 1]], [[0, 1], [0, 1]]])
    return form(transitions, jnp.array([[stay, leave], [0.0, -np.inf]]))


def build_terminal_choice(stay, leave):
    transitions = np.array([[[1.0, 0], [0, 1]], [[0, 1], [0, 1]]])
    return jb.DenseMDP(transitions, jnp.array([[stay, leave], [0.0, 0]]), terminal=[False, True])


def build_gambler(goal=100, win=0.4):
    capital, stake = np.indices((goal + 1, goal // 2 + 1))
    successors = np.clip(np.stack([capital + stake, capital - stake], -1), 0, goal)
    rows = jnp.broadcast_to(jnp.array([win, 1 - win]), successors.shape)
    allowed, ends = stake <= np.minimum(capital, goal - capital), capital[:, 0] % goal == 0
    return jb.SparseMDP(
        successors, rows, 1.0 * (capital[:, 0] == goal), mask=allowed, terminal=ends
    )


def build_haddad_monmege(n):
    states = np.arange(2 * n + 1)
    successors = np.column_stack([np.clip(states + np.sign(states - n), 0, 2 * n), 0 * states + n])
    rows = np.full(successors.shape, 0.5)
    successors[n], rows[n] = (n - 1, n + 1), (0.7, 0.3)
    ends = states % (2 * n) == 0
    return jb.SparseMDP(successors[:, None], rows[:, None], 1.0 * (states == 0), terminal=ends)


def load_qvbs(path, sign):
    """The model with its rewards times `sign`, its initial state, and the published value there."""
    with np.load(path) as file:
        starts, target = file["row_group_starts"], file["target"]
        states = np.repeat(np.arange(target.size), np.diff(starts))
        entries = file["data"], file["indices"], file["indptr"]
        transitions = sparse.csr_array(entries, (states.size, target.size))
        rewards = file["rewards"] if file["kind"] == "expected_reward" else transitions @ target
        actions = np.arange(states.size) - starts[states]
        mdp = jb.from_pairs(states, actions, transitions, sign * rewards, terminal=target)
        return mdp, int(file["initial_state"]), sign * file["ref_max" if sign > 0 else "ref_min"]


def test_gambler_policy_never_stakes_zero():
    mdp = build_gambler()
    solution = jb.solve(mdp, 1)
    assert_allclose(
        solution.values[25::25], [0.16, 0.4, 0.64, 1], atol=solution.error_bound + 1e-16
    )
    assert np.all(solution.policy[1:-1] > 0)
    assert_allclose(jb.evaluate(mdp, solution.policy, 1).values, solution.values, atol=1e-12)
    assert_certified(jb.evaluate(mdp, np.zeros(101, int), 1), np.arange(101) == 100)


def test_sutton_barto_grid_matches_published_values():
    mdp = jb.problems.grid_world("H...\n....\n....\n...H", slip=0, step_reward=-1)
    solution = jb.evaluate(mdp, np.full((16, 4), 0.25), 1)
    assert_allclose(solution.values[:8], [0, -14, -20, -22, -14, -18, -20, -20], atol=1e-12)
    assert_allclose(jb.solve(mdp, 1).values[:4], [0, -1, -2, -3], atol=1e-12)


def test_russell_norvig_grid_matches_published_values():
    published = [0.812, 0.868, 0.918, 1, 0.762, 0.660, -1, 0.705, 0.655, 0.611, 0.388]
    assert_allclose(jb.solve(jb.problems.grid_world(), 1).values, published, atol=5e-4)


def test_frozen_lake_reach_probability_is_certified():
    lake = jb.problems.grid_world("SFFF\nFHFH\nFFFH\nHFFG", slip=2 / 3, step_reward=0)
    solution = jb.solve(lake, 1)
    assert abs(solution.values[0] - 14 / 17) <= solution.error_bound < 1e-11
    assert_allclose(jb.evaluate(lake, solution.policy, 1).values, solution.values, atol=1e-12)


def test_haddad_monmege_is_certified_or_fails():
    solution = jb.solve(build_haddad_monmege(20), 1)
    assert abs(solution.values[20] - 0.7) <= solution.error_bound < 1e-8
    with pytest.raises(jb.ConvergenceError, match="Rounding"):
        jb.solve(build_haddad_monmege(100), 1)
    solution = jb.solve(build_haddad_monmege(100), 1, strict=False)
    assert not solution.converged and abs(solution.values[100] - 0.7) <= solution.error_bound


def test_traced_haddad_monmege_fails():
    solution = jax.jit(jb.solve)(build_haddad_monmege(100), 1.0)
    assert not solution.converged and np.isnan(solution.values).all()


@pytest.mark.parametrize("method", [None, "policy_iteration"])
@pytest.mark.parametrize("start", [None, [100.0, 0], [-100.0, 0]])
def test_initial_values_with_nonterminating_greedy_policy(method, start):
    solution = jb.solve(build_terminal_choice(-1, -5), 1, method=method, initial_values=start)
    assert_certified(solution, [-5, 0])
    assert solution.policy[0] == 1


@pytest.mark.parametrize("form", forms.FORMS)
@pytest.mark.parametrize(("leave", "value", "action"), [(1, 1, 1), (-1, 0, 0)])
def test_zero_reward_self_loop_is_worth_zero(form, leave, value, action):
    solution = jb.solve(build_absorbing_choice(0, leave, form), 1)
    assert_certified(solution, [value, 0])
    assert solution.policy[0] == action


def test_named_method_solves_zero_reward_cycle():
    solution = jb.solve(build_absorbing_choice(0, 1), 1, method="value_iteration")
    assert_certified(solution, [1, 0])
    assert solution.policy[0] == 1


def test_mixed_sign_cycle_is_decided_by_its_mean():
    def cycle(back):
        transitions = np.eye(3)[[[1, 2], [0, 2], [2, 2]]]
        return jb.DenseMDP(transitions, [[1, 0], [back, 0], [0, 0]], terminal=[False, False, True])

    assert_certified(jb.solve(cycle(-2), 1), [1, 0, 0])
    with pytest.raises(jb.ModelError, match="not defined"):
        jb.solve(cycle(-1), 1)
    with pytest.raises(jb.ModelError, match=r"\+inf"):
        jb.solve(cycle(-0.5), 1)


def test_discount_vector_with_ones():
    assert_certified(jb.solve(build_absorbing_choice(1, 3), np.array([0.75, 1])), [4, 0])
    swap = jb.DenseMDP(np.eye(2)[[[1, 1], [0, 0]]], [1.0, 2])
    assert_certified(jb.solve(swap, np.array([1, 0.5])), [6, 5])


def test_temperature_adds_entropy_to_cycles():
    # exp(V) = exp(-1 + V) + exp(-5)
    assert_certified(
        jb.solve(build_absorbing_choice(-1, -5), 1, temperature=1), [-5 - np.log1p(-1 / np.e), 0]
    )
    assert_certified(jb.solve(build_absorbing_choice(0, 1), 1, temperature=0), [1, 0])
    with pytest.raises(jb.ModelError, match=r"state 0 is \+inf"):
        jb.solve(build_absorbing_choice(0, 1), 1, temperature=0.01)
    wander = jb.problems.grid_world("G...\n....", slip=0, step_reward=-0.1)
    with pytest.raises(jb.ModelError, match="entropy"):
        jb.solve(wander, 1, temperature=1)


def test_batch_of_discounts_up_to_one():
    sweep = jax.jit(jax.vmap(jb.solve, (None, 0)))
    solution = sweep(build_terminal_choice(-1, -5), jnp.array([0.5, 1]))
    assert_allclose(solution.values[:, 0], [-2, -5])
    solution = sweep(build_terminal_choice(0, 1), jnp.array([0.5, 1]))
    assert solution.status.tolist() == [jb.Status.CONVERGED, jb.Status.NEEDS_GRAPH_ANALYSIS]
    assert_allclose(solution.values[:, 0], [1, np.nan])


def test_concrete_model_inside_jit_gets_graph_analysis():
    mdp = build_absorbing_choice(0, 1)
    assert_allclose(jax.jit(lambda x: x * jb.solve(mdp, 1).values)(2.0), [2, 0])
    assert_allclose(jax.jit(lambda: jb.evaluate(mdp, [0, 0], 1).values)(), [0, 0])


def test_derivatives_through_zero_reward_cycles():
    def value(win):
        # Bold play from a quarter of the goal must win twice.
        return jb.solve(build_gambler(4, win), 1).values[1]

    assert_allclose(jax.value_and_grad(value)(0.4), [0.16, 0.8])
    assert_allclose(jax.jacfwd(lambda x: jb.solve(build_gambler(4), x).values[1])(1.0), 0.32)


def test_long_random_walk_with_zero_rewards():
    size = 20_001
    states = np.arange(size)
    successors = np.clip(states[:, None, None] + np.array([[-1, 1], [0, 0]]), 0, size - 1)
    ends = states % (size - 1) == 0
    mdp = jb.SparseMDP(successors, 0.5 + 0 * successors, 1.0 * (states == size - 1), terminal=ends)
    solution = jb.solve(mdp, 1, tol=1e-6)
    assert_certified(solution, states / (size - 1))
    assert solution.iterations < 10


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    "name", ["consensus_2_16", "firewire_false_3", "wlan_3", "zeroconf_1000_8_reset"]
)
def test_published_protocol_models(data, name, sign):
    mdp, initial, published = load_qvbs(data / "qvbs" / f"{name}.npz", sign)
    assert_allclose(jb.solve(mdp, 1).values[initial], published, rtol=1e-6)


@pytest.mark.parametrize("seed", range(36))
def test_random_models_against_exact_fractions(seed):
    model = reference.generate_model(
        seed, reference.REWARD_KINDS[seed % 3], scale=2.0 ** (seed % 7 * 10 - 30)
    )
    exact = reference.compute_optimal_total(model)
    for dtype in np.float64, np.float32:
        mdp = jb.DenseMDP(model[0].astype(dtype), model[1].astype(dtype), terminal=model[2])
        if exact is None:
            with pytest.raises(jb.ModelError, match="the value at state"):
                jb.solve(mdp, 1)
            continue
        solution = jb.solve(mdp, 1)
        assert solution.values.dtype == dtype
        values, finite = np.asarray(solution.values), exact > -np.inf
        assert np.all(values[~finite] == -np.inf)
        if finite.any():
            error = reference.compute_max_error(values[finite], exact[finite])
            assert error <= float(solution.error_bound)
        assert np.all(reference.compute_policy_total(model, np.asarray(solution.policy)) == exact)


def test_compiled_bound_holds_or_solve_fails():
    solve, successes = jax.jit(jb.solve), 0
    for seed in range(24):
        transitions, rewards, terminal = reference.generate_model(seed, terminal_probability=0.4)
        model = transitions, rewards - seed % 2, terminal
        solution = solve(jb.DenseMDP(*model[:2], terminal=terminal), 1.0)
        if solution.converged:
            successes, exact = successes + 1, reference.compute_optimal_total(model)
            assert reference.compute_max_error(solution.values, exact) <= float(
                solution.error_bound
            )
            assert np.all(
                reference.compute_policy_total(model, np.asarray(solution.policy)) == exact
            )
    assert successes >= 8


def test_initial_policy_with_exponential_hitting_time():
    """Slow service empties a long queue too, but no factorisation can evaluate that."""
    queue = families.build_queue(5000)
    rewards, empty = queue.rewards - 0.01, np.arange(5000) == 0
    mdp = jb.SparseMDP(queue.successors, queue.probabilities, rewards, terminal=empty)
    values = np.asarray(jb.solve(mdp, 1).values)
    assert_allclose(
        (rewards + queue.compute_expected_values(values)).max(1)[1:], values[1:], rtol=1e-12
    )


def test_open_grid_with_many_near_ties():
    mdp = jb.problems.grid_world("\n".join(["." * 200] * 199 + ["." * 199 + "G"]), slip=0.2)
    solution, table = jb.solve(mdp, 1), mdp.table()
    assert solution.iterations < 30
    q = (table.rewards + table.transitions @ np.asarray(solution.values)).reshape(-1, 4)
    assert_allclose(q.max(1), solution.values[:-1], atol=1e-11)


def test_positive_cycle_is_reported_with_its_state():
    loop = build_absorbing_choice(1, 0).with_labels(["here", "out"], ["stay", "leave"])
    with pytest.raises(jb.ModelError, match=r"state 'here' is \+inf"):
        jb.solve(loop, 1)
    for solution in jax.jit(lambda: jb.solve(loop, 1))(), jb.solve(loop, 1, strict=False):
        assert solution.status == jb.Status.INFINITE_VALUE and np.isnan(solution.values).all()


def test_failed_compiled_trial_continues_on_the_host():
    tuning = jb.Tuning(max_table_entries=0)
    assert_certified(jb.solve(build_terminal_choice(-1, -5), 1, tuning=tuning), [-5, 0])
    assert_certified(jb.solve(build_terminal_choice(0, 1), 1, tuning=tuning), [1, 0])


def build_dead_end(safe_reward=-4.0, form=forms.dense):
    """At state 0, action 0 may lead to state 1, which loses 1 for ever. State 2 is absorbing."""
    transitions = np.array([[[0, 0.5, 0.5], [0, 0, 1]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    return form(transitions, jnp.array([[10.0, safe_reward], [-2.0, -1.0], [0.0, -np.inf]]))


@pytest.mark.parametrize("form", forms.FORMS)
def test_dead_end_is_minus_infinity_and_is_avoided(form):
    solution = jb.solve(build_dead_end(form=form), 1)
    assert solution.converged and solution.error_bound < 1e-13
    assert solution.values.tolist() == [-4, -np.inf, 0] and solution.policy.tolist() == [1, 1, 0]


def test_policy_that_risks_a_dead_end_is_worth_minus_infinity():
    assert jb.evaluate(build_dead_end(), [0, 0, 0], 1).values.tolist() == [-np.inf, -np.inf, 0]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.1}, {"method": "policy_iteration"}])
def test_derivatives_beside_a_dead_end(options):
    def compute_values(safe_reward):
        return jb.solve(build_dead_end(safe_reward), 1, **options).values

    values, derivatives = jax.jvp(compute_values, (-4.0,), (1.0,))
    assert_allclose(values, [-4, -np.inf, 0], atol=1e-12)
    assert_allclose(derivatives, [1, 0, 0], atol=1e-12)


def test_mixed_sign_cycle_without_an_exit_is_decided_by_its_mean():
    def build_cycle(return_reward):
        return jb.DenseMDP(
            np.eye(3)[[[1, 2], [0, 0], [1, 1]]], [[1, -9], [return_reward] * 2, [0, 0]]
        )

    assert jb.solve(build_cycle(-2), 1).values.tolist() == [-np.inf] * 3
    with pytest.raises(jb.ModelError, match="not defined"):
        jb.solve(build_cycle(-1), 1)
    with pytest.raises(jb.ModelError, match=r"\+inf"):
        jb.solve(build_cycle(-0.5), 1)


def generate_lake(size, seed):
    """A square map with 10% holes, and the goal in the last cell."""
    cells = np.where(np.random.default_rng(seed).random((size, size)) < 0.1, "H", ".")
    cells[0, 0], cells[-1, -1] = "S", "G"
    return ["".join(row) for row in cells]


def compute_hitting_probabilities(table, policy):
    """The policy's probability of reaching the last state, by a direct solve in SciPy."""
    rows = np.flatnonzero(table.actions == policy[table.states])
    chain = table.transitions[rows].astype(float)
    chain = sparse.diags_array(1 / chain.sum(1)) @ chain
    matrix = (1 + 1e-15) * sparse.eye_array(rows.size) - chain[:, table.states[rows]]
    probabilities = np.array(table.terminal_values, float)
    probabilities[table.states[rows]] = spsolve(matrix.tocsc(), chain[:, [-1]].toarray()[:, 0])
    return probabilities


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize(("size", "count"), [(16, 24), (64, 2)])
def test_random_lakes_are_certified(size, count, x64):
    for seed in range(count):
        with jax.enable_x64(x64):
            lake = jb.problems.grid_world(generate_lake(size, seed), slip=0.2, step_reward=0)
            solution, table = jax.device_get(jb.solve(lake, 1)), lake.table()
        values = solution.values.astype(float)
        assert solution.iterations < 100 and values.min() >= 0 and values.max() <= 1
        assert solution.error_bound < (1e-9 if x64 else 1e-4)
        residuals = table.transitions @ values - values[table.states]
        assert residuals.max() <= 2 * solution.error_bound + 4 * np.finfo(solution.values.dtype).eps
        # Where the value is exactly 1, the policy may take too long for a factorisation.
        if not np.any(values[:-1] == 1):
            achieved = compute_hitting_probabilities(table, solution.policy)
            assert_allclose(achieved, values, atol=1e-7 + solution.error_bound)


def test_largest_lake_is_certified():
    lake = jb.problems.grid_world(generate_lake(200, 0), slip=0.2, step_reward=0)
    solution = jb.solve(lake, 1)
    assert solution.error_bound < 1e-9 and solution.iterations < 100
    achieved = compute_hitting_probabilities(lake.table(), np.asarray(solution.policy))
    assert_allclose(achieved[0], solution.values[0], atol=1e-7)


@pytest.mark.parametrize("slip", [0.2, 0.002])
def test_certain_and_impossible_states_are_exact(slip):
    # Left of the wall, the hole can be avoided. Right of it, the goal cannot be reached.
    lake = jb.problems.grid_world("G...#..\n....#..\n.H..#.H\n....#..", slip=slip, step_reward=0)
    solution = jb.solve(lake, 1)
    assert [float(solution.value_of(cell)) for cell in [(3, 3), (0, 1), (0, 5)]] == [1, 1, 0]


def test_sure_exit_with_exponential_hitting_time_is_exact():
    states = np.arange(400)
    successors = np.stack([np.minimum(states + 1, 399), 0 * states], -1)[:, None]
    mdp = jb.SparseMDP(
        successors, 0.5 + 0 * successors, 1.0 * (states == 399), terminal=states == 399
    )
    assert np.all(jb.solve(mdp, 1).values == 1)


@pytest.mark.parametrize(("x64", "penalty"), [(True, -1e20), (False, -1e9)])
@pytest.mark.parametrize("step_reward", [-0.04, 0])
def test_avoidable_penalty_changes_no_other_state(x64, penalty, step_reward):
    def solve(pit):
        layout = "\n".join(["." * 29 + "+", "." * 28 + "#-", *["." * 30] * 28])
        return jax.device_get(
            jb.solve(jb.problems.grid_world(layout, 0.6, step_reward, {"-": pit}), 1)
        )

    with jax.enable_x64(x64):
        solution, expected = solve(penalty), solve(-1e4)
    others = expected.values != -1e4
    assert_allclose(solution.values[others], expected.values[others], atol=1e-11 if x64 else 1e-5)


def test_zero_values_are_certified():
    assert_certified(jb.solve(build_terminal_choice(-3, 0), 1), [0, 0])
    assert_certified(jb.evaluate(build_terminal_choice(0, 0), [[0.5, 0.5]] * 2, 1), [0, 0])
    transitions = np.array([[[0.5, 0.5]] * 2, [[0, 1]] * 2])
    mdp = jb.DenseMDP(transitions, [[1.0, -1], [0, 0]], terminal=[False, True])
    assert_certified(jb.evaluate(mdp, [[0.5, 0.5]] * 2, 1), [0, 0])


def test_underflow_in_float32_gives_a_true_bound():
    terminal = [False, True]
    with jax.enable_x64(False):
        rare_goal = jb.DenseMDP([[[1, 1e-50]], [[0, 1]]], [0.0, 1], terminal=terminal)
        assert jb.solve(rare_goal, 1).values.tolist() == [1, 1]
        for row, reward, expected in ([1, 1e-50], 1e-45, 1e5), ([0.99, 0.01], 1e-38, 1e-36):
            mdp = jb.DenseMDP([[row], [[0, 1]]], [reward, 0], terminal=terminal)
            solution = jb.solve(mdp, 1, strict=False)
            assert not abs(float(solution.values[0]) - expected) > float(solution.error_bound)
