"""Sharded models and batches. The checks on several devices run in child processes."""

import socket
from functools import partial
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import jaxbellman as jb
from jaxbellman._backend import memory
from tests import forms
from tests.children import child, finish
from tests.references import compute_optimal_values

SIZE, DISCOUNT = 10, 0.9
TRANSITIONS, REWARDS = forms.generate_dense_model(0, SIZE)
VALUES = compute_optimal_values(TRANSITIONS, REWARDS, DISCOUNT)
CHAIN = np.array([[0.7, 0.3], [0.4, 0.6]])
assert_close = partial(chex.assert_trees_all_close, rtol=1e-9, atol=1e-11)


def build_factored(transitions, rewards):
    return jb.FactoredMDP(CHAIN, rewards.reshape(5, 2, 3))


def build_factored_with_next_state(transitions, rewards):
    next_state = np.arange(30).reshape(5, 2, 3) * 7 % 5
    return jb.FactoredMDP(CHAIN, rewards.reshape(5, 2, 3), next_state=next_state)


def compute_reward_gradient():
    """Return the gradient of the sum of the optimal values in the rewards, by NumPy."""
    states, gradient = np.arange(SIZE), np.zeros_like(REWARDS)
    policy = np.argmax(REWARDS + DISCOUNT * TRANSITIONS @ VALUES, axis=1)
    matrix = np.eye(SIZE) - DISCOUNT * TRANSITIONS[states, policy]
    gradient[states, policy] = np.linalg.solve(matrix.T, np.ones(SIZE))
    return gradient


def get_sparse_rows(states, rewards=REWARDS):
    successors = np.broadcast_to(np.arange(SIZE), (len(states), 3, SIZE))
    xp = np if isinstance(states, np.ndarray) else jnp
    probabilities = xp.asarray(TRANSITIONS)[states]
    return {"successors": successors, "probabilities": probabilities, "rewards": rewards[states]}


def get_dense_rows(states):
    return {"transitions": TRANSITIONS[states], "rewards": REWARDS[states]}


def check_interface(form):
    """Compare every method, and a derivative in the model's arrays, with the unsharded model."""
    rng = np.random.default_rng(1)
    values, discounts, bonus = jnp.asarray(rng.random((3, SIZE)))
    states, actions = jnp.int32([np.arange(SIZE), rng.integers(2, size=SIZE)])
    keys = jax.random.split(jax.random.key(0), SIZE)
    weights = jnp.asarray(np.isfinite(REWARDS) / np.isfinite(REWARDS).sum(1, keepdims=True))

    @jax.jit
    def call_methods(mdp):
        mdp = mdp.validate()
        chains = mdp.restrict(actions), mdp.restrict(weights).add_state_rewards(bonus)
        return [
            *(jnp.exp(mdp.rewards), jnp.exp(mdp.negate_rewards().rewards)),
            mdp.compute_expected_values(values),
            mdp.compute_greedy_values(values, discounts),
            mdp.compute_policy_values(values, DISCOUNT, actions),
            jax.vmap(mdp.build_sampler())(states, actions, keys),
            [chain.compute_q_values(values, discounts) for chain in chains],
            [x.sum_over_outcomes(lambda p, a, b: (p * (a - b),), values) for x in (mdp, chains[1])],
            chains[1].rounding,
        ]

    def compute_gradients(distribute):
        def compute_loss(*arrays):
            mdp = distribute(form(*arrays)).validate()
            return jnp.sum(jnp.sin(mdp.compute_policy_values(values, discounts, actions)))

        return jax.jit(jax.grad(compute_loss, (0, 1)))(TRANSITIONS, REWARDS)

    mdp = form(TRANSITIONS, REWARDS)
    sharded = jb.shard(mdp)
    assert_close(call_methods(sharded), call_methods(mdp.validate()))
    assert_close(compute_gradients(jb.shard), compute_gradients(lambda mdp: mdp))
    assert_close(sharded.table().transitions.toarray(), mdp.table().transitions.toarray())


def check_forms():
    assert jax.device_count() == 4
    for form in (*forms.FORMS, build_factored, build_factored_with_next_state):
        check_interface(form)


def check_solves():
    labelled = forms.dense(TRANSITIONS, REWARDS).with_labels("abcdefghij", "xyz")
    solution = jb.solve(jb.shard(labelled), DISCOUNT)
    assert_close((solution.values, solution.value_of("j")), (VALUES, VALUES[-1]))

    def sum_values(rewards):
        return jb.solve(jb.shard(forms.functional(TRANSITIONS, rewards)), DISCOUNT).values.sum()

    assert_close(jax.jit(jax.grad(sum_values))(REWARDS), compute_reward_gradient())

    # Three states on four devices, in float32, under vmap.
    forest = jax.tree.map(lambda x: x.astype("f4") if x.dtype == "f8" else x, jb.problems.forest())
    batch = jax.vmap(partial(jb.solve, jb.shard(forest)))(jnp.float32([0.9, 1.5]))
    assert batch.values.dtype == np.float32 and batch.converged.tolist() == [True, False]
    assert_allclose(batch.values[0], (26.244, 29.484, 33.484), rtol=1e-5)

    # Long float32 rows need the compensated backup.
    rng = np.random.default_rng(0)
    rows = softmax(rng.normal(size=(130, 2, 130)) + 20 * np.eye(130)[:, None], -1).astype("f4")
    rewards = rng.normal(size=(130, 2)).astype("f4")
    solution = jb.solve(jb.shard(jb.DenseMDP(rows, rewards)), 0.999)
    rows = rows / rows.sum(-1, keepdims=True, dtype=float)
    expected = compute_optimal_values(rows, rewards.astype(float), 0.999)
    assert abs(np.asarray(solution.values) - expected).max() <= float(solution.error_bound)


def check_changed_leaves():
    def scale_floats(mdp, factor):
        return jax.tree.map(lambda x: x * factor if x.dtype == "f8" else x, mdp)

    sharded = jb.shard(forms.dense(TRANSITIONS, REWARDS))
    compute_best = partial(jb.bellman_optimality, values=VALUES, discount=DISCOUNT)
    compiled = jax.jit(compute_best)
    assert_close([f(scale_floats(sharded, 1)) for f in (compute_best, compiled)], [VALUES] * 2)
    for factor in 0.9, -1, 1 + 2**-52:
        assert np.isnan(compiled(scale_floats(sharded, factor))).all()
        with pytest.raises(jb.ModelError, match="leaves of a sharded table were changed"):
            compute_best(scale_floats(sharded, factor))
    negated = jb.q_values(sharded.negate_rewards(), np.zeros(SIZE), DISCOUNT)
    assert_close(negated, np.where(np.isfinite(REWARDS), -REWARDS, -np.inf))

    functional = jb.shard(forms.functional(TRANSITIONS, REWARDS))
    doubled = functional.replace(params=(TRANSITIONS, 2 * REWARDS))
    assert type(doubled) is type(functional)
    assert_close(compiled(doubled), (2 * REWARDS + DISCOUNT * TRANSITIONS @ VALUES).max(1))


def check_outcome_rewards():
    rewards = np.random.default_rng(2).normal(size=TRANSITIONS.shape)

    def step(_, state, action, event):
        outcome = state[0], action, event
        return event[None], jnp.asarray(TRANSITIONS)[outcome], jnp.asarray(rewards)[outcome]

    tabulated = jb.FunctionalMDP(step, SIZE, 3, SIZE)
    for mdp in forms.dense(TRANSITIONS, rewards), forms.ragged(TRANSITIONS, rewards), tabulated:
        assert_close(jb.shard(mdp).table().outcome_rewards, rewards[TRANSITIONS > 0])


def check_rows():
    ring = np.arange(1, 1002)[:, None, None] % 1001 * np.ones((1, 8, 8), int)
    mdp = jb.SparseMDP(ring, np.full(ring.shape, 1 / 8), np.ones(1001))
    local_bytes = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(jb.shard(mdp)))
    assert local_bytes < 0.27 * sum(leaf.nbytes for leaf in jax.tree.leaves(mdp))
    for rows in (get_sparse_rows, get_dense_rows):
        q = jb.q_values(jb.shard_rows(rows, SIZE), np.arange(SIZE), DISCOUNT)
        assert_close(q, REWARDS + DISCOUNT * TRANSITIONS @ np.arange(SIZE))

    def get_corrupt_rows(key, entry, states):
        arguments = get_sparse_rows(states)
        arguments[key] = np.array(arguments[key])
        arguments[key][states == 7, 1] = entry
        return arguments

    for key, entry in (("probabilities", 0.5), ("rewards", np.nan), ("successors", SIZE)):
        with pytest.raises(jb.ModelError, match="at state 7, action 1"):
            jb.shard_rows(partial(get_corrupt_rows, key, entry), SIZE)

    def get_mixed_rows(states):
        return get_sparse_rows(states) if states[0] else get_dense_rows(states)

    with pytest.raises(jb.ModelError, match="same shapes"):
        jb.shard_rows(get_mixed_rows, SIZE)
    check_traced_rows()


def check_traced_rows():
    @jax.jit
    def compute_best(rewards):
        mdp = jb.shard_rows(partial(get_sparse_rows, rewards=rewards), SIZE)
        return jb.bellman_optimality(mdp, np.zeros(SIZE), DISCOUNT)

    # After an optimizer's step, the parameters are on the mesh.
    rewards = REWARDS + 0 * jax.grad(lambda rewards: compute_best(rewards).sum())(REWARDS)
    assert_close(compute_best(rewards), REWARDS.max(1))
    assert np.isnan(compute_best(rewards.at[7, 1].set(np.inf))).all()


def check_batch():
    """One state with a reward of 1 is worth 1 / (1 - γ)."""

    @chex.assert_max_traces(1)
    def compute_value(mdp, discount):
        return jax.value_and_grad(lambda x: jb.solve(mdp, x).values[0])(discount)

    mdp, discounts = jb.DenseMDP([[[1.0]]], [1.0]), np.linspace(0.1, 0.9, 5)
    solve_batch = jb.shard_batch(compute_value, in_axes=(None, 0))
    assert_close(solve_batch(mdp, discounts), (1 / (1 - discounts), 1 / (1 - discounts) ** 2))
    values, _ = solve_batch(mdp, np.array([0.5, 2, 0.5, 0.5, 0.5]))
    assert_allclose(values, [2, np.nan, 2, 2, 2])
    for x in (np.arange(1.0, 2), np.arange(8.0)):
        assert_close(jax.grad(lambda x: jb.shard_batch(jnp.sin)(x).sum())(x), np.cos(x))


@pytest.mark.parametrize(
    "checks",
    [
        ["check_forms"],
        ["check_solves", "check_batch"],
        ["check_changed_leaves", "check_outcome_rewards", "check_rows"],
    ],
    ids=["interface", "solves", "construction"],
)
def test_four_devices_match_one(checks):
    with child(run_checks, checks, devices=4) as process:
        finish(process)


def run_checks(names):
    jax.config.update("jax_disable_most_optimizations", True)
    for name in names:
        globals()[name]()


def run_in_two_processes(port, process_id, directory):
    jb.start_processes(f"127.0.0.1:{port}", 2, process_id, cluster_detection_method="deactivate")
    assert (jax.device_count(), jax.local_device_count()) == (2, 1)
    requested = set()
    mdp = jb.shard_rows(lambda states: requested.update(states) or get_sparse_rows(states), SIZE)
    assert requested == set(range(5 * process_id, 5 * process_id + 5))

    # Only process 0 accesses the checkpoint, so the other's path need not exist.
    path = Path(directory, f"{process_id}.npz")
    solve_long = partial(jb.solve_long, mdp, progress=False, checkpoint=path)
    assert not solve_long(DISCOUNT, max_iterations=2, strict=False).converged
    assert_close(solve_long(DISCOUNT).values, VALUES)
    assert path.exists() == (process_id == 0)
    with pytest.raises(jb.ModelError, match="discount"):
        solve_long(0.5)

    def sum_values(rewards):
        return jb.solve(jb.shard(forms.dense(TRANSITIONS, rewards)), DISCOUNT).values.sum()

    assert_close(jax.value_and_grad(sum_values)(REWARDS), (VALUES.sum(), compute_reward_gradient()))
    functional = jb.shard(forms.functional(TRANSITIONS, REWARDS))
    assert_close(jb.bellman_optimality(functional, solve_long(DISCOUNT).values, DISCOUNT), VALUES)
    assert_close(mdp.table().transitions.toarray(), TRANSITIONS[np.isfinite(REWARDS)])
    x = np.arange(4.0)
    assert_close(jb.shard_batch(jnp.sin)(x), np.sin(x))
    assert_close(jax.grad(lambda x: jb.shard_batch(jnp.sin)(x).sum())(x), np.cos(x))

    corrupt_rewards = np.where(np.arange(SIZE)[:, None] == 7, np.nan, REWARDS)
    with pytest.raises(jb.ModelError, match="at state 7, action 0"):
        jb.shard_rows(partial(get_sparse_rows, rewards=corrupt_rewards), SIZE)
    listeners = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert listeners and all(c.laddr.ip.endswith("127.0.0.1") for c in listeners), listeners


def test_two_processes_share_a_model(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    start = partial(child, run_in_two_processes, port)
    with start(0, str(tmp_path)) as first, start(1, str(tmp_path)) as second:
        finish(first)
        finish(second)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.shard(TRANSITIONS), "Expected a model"),
        (lambda: jb.shard(forms.dense(TRANSITIONS, REWARDS), 4), "Mesh"),
        (lambda: jb.shard(forms.dense(TRANSITIONS, REWARDS)).replace(rewards=REWARDS), "before"),
        (lambda: jb.shard_rows(get_dense_rows, 0), "num_states"),
        (lambda: jb.shard_rows(get_dense_rows, SIZE - 1), r"shape \(1, A, 9\)"),
        (lambda: jb.shard_rows(lambda states: REWARDS[states], SIZE), "dict"),
        (lambda: jb.shard_rows(get_sparse_rows, 2**30), "GB.*more machines"),
        (lambda: jb.shard_batch(jnp.add)(np.ones(2), np.ones(3)), "one leading size"),
        (lambda: jb.shard_batch(jnp.sin, in_axes=1)(np.ones((2, 2))), "in_axes"),
    ],
)
def test_invalid_input_raises_model_error(monkeypatch, call, message):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 2**30)
    with pytest.raises(jb.ModelError, match=message):
        call()
