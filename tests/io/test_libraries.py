"""Models from Gymnasium, QuantEcon and pymdptoolbox."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from scipy import sparse

import jaxbellman as jb
from tests.forms import generate_dense_model


def get_tensors(mdp):
    """(S, A, S') transitions and (S, A) rewards, with zeros and -inf where there is no pair."""
    table, shape = mdp.table(), (mdp.num_states, mdp.num_actions)
    transitions, rewards = np.zeros((*shape, shape[0])), np.full(shape, -np.inf)
    transitions[table.states, table.actions] = table.transitions.toarray()
    rewards[table.states, table.actions] = table.rewards
    return transitions, rewards


def compute_episode_values(table, discount):
    """Value iteration on Gymnasium's own table."""
    values = np.zeros(len(table))
    for _ in range(60):
        values = [
            max(
                sum(p * (r + discount * (not ended) * values[s]) for p, s, r, ended in outcomes)
                for outcomes in table[state].values()
            )
            for state in range(len(table))
        ]
    return values


def test_cliff_walking_ends_at_the_goal():
    mdp = jb.from_gymnasium(gym.make("CliffWalking-v1"))
    assert (mdp.num_states, mdp.num_actions) == (48, 4)
    assert jb.solve(mdp, 0.9).values[36] == pytest.approx(-7.458134, abs=1e-6)


@pytest.mark.parametrize(("discount", "value"), [(0.99, 0.542026), (1.0, 14 / 17)])
def test_frozen_lake_matches_known_values(discount, value):
    mdp = jb.from_gymnasium(gym.wrappers.RecordEpisodeStatistics(gym.make("FrozenLake-v1")))
    assert np.flatnonzero(mdp.terminal).tolist() == [5, 7, 11, 12, 15]
    assert jb.solve(mdp, discount).values[0] == pytest.approx(value, abs=1e-6)


def test_gymnasium_and_mdptoolbox_keep_rewards_per_outcome():
    table = jb.from_gymnasium(gym.make("FrozenLake-v1")).table()
    np.testing.assert_array_equal(table.outcome_rewards, table.transitions.indices == 15)
    P, R = np.array([[0.8, 0.2], [0, 1]]), np.array([[[10, 6], [0, 1]]])
    for matrix in P, sparse.csr_array(P):
        assert jb.from_mdptoolbox([matrix], R).table().outcome_rewards.tolist() == [10, 6, 1]


def test_taxi_keeps_its_state_numbers():
    env = gym.make("Taxi-v4")
    values = jb.solve(jb.from_gymnasium(env), 0.6).values
    np.testing.assert_allclose(
        values, [*compute_episode_values(env.unwrapped.P, 0.6), 0], atol=1e-9
    )


def test_termination_into_active_state_adds_terminal_state():
    table = {0: {0: [(0.5, 1, 0, True), (0.5, 1, 0, False)]}, 1: {0: [(1.0, 1, 1, False)]}}
    transitions, rewards = get_tensors(jb.from_gymnasium(SimpleNamespace(P=table)))
    assert transitions[:, 0].tolist() == [[0, 0.5, 0.5], [0, 1, 0], [0, 0, 0]]
    assert rewards[:2, 0].tolist() == [0, 1]


def test_initial_state_entered_only_on_termination_keeps_its_reward():
    mdp = jb.from_gymnasium(SimpleNamespace(P=[[[(1.0, 0, 3.0, True)]]]))
    assert mdp.terminal.tolist() == [False, True]
    assert mdp.rewards[0, 0] == 3


class TimeLimit(gym.wrappers.TimeLimit):
    """A user's wrapper, which has the name and the base class of a safe one."""


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gym.make("CartPole-v1"), "CartPoleEnv has no table"),
        (lambda: "FrozenLake-v1", "gymnasium.make"),
        (lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), abs), "TransformReward"),
        (lambda: gym.wrappers.RepeatAction(gym.make("FrozenLake-v1"), 3), "RepeatAction"),
        (
            lambda: gym.wrappers.TransformObservation(gym.make("FrozenLake-v1"), abs, None),
            "TransformObservation",
        ),
        (lambda: gym.wrappers.Autoreset(TimeLimit(gym.make("FrozenLake-v1"), 5)), "TimeLimit"),
        (lambda: SimpleNamespace(P={0: {0: [(1, 2, 0, True)]}}), "state 0, action 0 is 2"),
        (lambda: SimpleNamespace(P={0: {0: [(0.5, 0, 0, False)]}}), "sum to 0.5"),
        (lambda: SimpleNamespace(P={0: {0: [(1, 0, 0)]}}), "must list"),
        (lambda: SimpleNamespace(P={1: {0: [(1, 0, 0, False)]}}), "numbered from 0"),
    ],
)
def test_unsupported_environment_raises(make, cause):
    with pytest.raises(jb.ModelError, match=cause):
        jb.from_gymnasium(make())


@pytest.mark.parametrize("rows", [None, np.asarray, sparse.csr_matrix])
def test_every_quantecon_form_converts(rows):
    from quantecon.markov import DiscreteDP

    transitions, rewards = generate_dense_model(0)
    ddp = DiscreteDP(rewards, transitions, 0.9)
    if rows:
        pairs = np.nonzero(rewards > -np.inf)
        ddp = DiscreteDP(rewards[pairs], rows(transitions[pairs]), 0.9, *pairs)
    actual = get_tensors(jb.from_quantecon(ddp))
    np.testing.assert_allclose(actual[0], transitions * (rewards > -np.inf)[..., None])
    np.testing.assert_array_equal(actual[1], rewards)


def test_quantecon_values_become_labels():
    from quantecon.markov import DiscreteDP

    ddp = DiscreteDP([[5, 10], [-1, -np.inf]], [[(0.5, 0.5), (0, 1)], [(0, 1), (0.5, 0.5)]], 0.95)
    ddp.state_values = np.array([[0, 1], [2, 3]])
    solution = jb.solve(jb.from_quantecon(ddp), ddp.beta)
    assert solution.value_of((0, 1)) == pytest.approx(-8.57142857)
    with pytest.raises(jb.ModelError, match="DiscreteDP"):
        jb.from_quantecon(np.eye(2))


def map_list(convert):
    return lambda arrays: [convert(array) for array in arrays]


def to_object_array(arrays):
    result = np.empty(len(arrays), object)
    result[:] = map_list(sparse.csr_matrix)(arrays)
    return result


LAYOUTS = [np.asarray, np.ndarray.tolist, tuple, map_list(sparse.csr_matrix), to_object_array]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mdptoolbox_takes_every_shape_of_reward(layout):
    transitions, _ = generate_dense_model(1)
    random = np.random.default_rng(1)
    by_state, by_pair, by_outcome = (random.normal(size=shape) for shape in (6, (6, 3), (3, 6, 6)))
    expected = np.einsum("sat,ast->sa", transitions, by_outcome)
    cases = [
        *((given, np.tile(by_state, (3, 1)).T) for given in (by_state, by_state.tolist())),
        *((given, by_pair) for given in (by_pair, by_pair.tolist(), sparse.csr_matrix(by_pair))),
        *((list(by_pair.T.reshape(3, *shape)), by_pair) for shape in ((6,), (6, 1), (1, 6))),
        (by_pair.T.tolist(), by_pair),
        *((arrange(by_outcome), expected) for arrange in LAYOUTS),
    ]
    for given, rewards in cases:
        actual = get_tensors(jb.from_mdptoolbox(layout(transitions.transpose(1, 0, 2)), given))
        np.testing.assert_allclose(actual[0], transitions)
        np.testing.assert_allclose(actual[1], rewards)


def test_mdptoolbox_forest_matches_known_values():
    P = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
    values = jb.solve(jb.from_mdptoolbox(P, np.array([[0, 0], [0, 1], [4, 2]])), 0.9).values
    np.testing.assert_allclose(values, [26.244, 29.484, 33.484])


@pytest.mark.parametrize("reward_layout", LAYOUTS)
@pytest.mark.parametrize("layout", [np.asarray, map_list(sparse.csr_matrix)])
def test_mdptoolbox_empty_row_with_infinite_rewards_is_unavailable(layout, reward_layout):
    P = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]])
    R = np.array([[[4, 6], [-np.inf, -1]], [[0, 10], [-np.inf, -np.inf]]])
    _, rewards = get_tensors(jb.from_mdptoolbox(layout(P), reward_layout(R)))
    assert rewards.tolist() == [[5, 10], [-1, -np.inf]]


def test_sparse_mdptoolbox_input_is_never_made_dense():
    identity = sparse.identity(200_000, format="csr")
    mdp = jb.from_mdptoolbox([identity], [2 * identity])
    assert (np.asarray(mdp.rewards) == 2).all()


@pytest.mark.parametrize(
    ("P", "R", "cause"),
    [
        (np.ones((3, 2, 3)) / 3, np.zeros(3), "use DenseMDP"),
        ([np.eye(2), np.eye(3)], np.zeros(2), "shapes"),
        ([], [], "shapes"),
        ([np.eye(3)] * 2, np.zeros((2, 3)), r"R must have shape \(3,\), \(3, 2\)"),
        ([np.eye(2)] * 2, [[5, 10], [-1, 2]], "either first"),
        ([sparse.eye(2), sparse.eye(2) / 2], np.zeros(2), "state 0, action 1 sum to 0.5"),
    ],
)
def test_invalid_mdptoolbox_input_raises(P, R, cause):
    with pytest.raises(jb.ModelError, match=cause):
        jb.from_mdptoolbox(P, R)
