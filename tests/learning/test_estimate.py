"""Maximum likelihood. With one state it is a plain logit, whose answers have closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.tree_util import Partial
from scipy.special import log_softmax, logsumexp

import jaxbellman as jb
from jaxbellman._backend.programs import trace_function
from jaxbellman.learning.likelihood import CenteredValues, Likelihood, ModelFamily
from jaxbellman.learning.observations import count_choices
from jaxbellman.models.validation import Checks
from tests.forms import ALL_FORMS, generate_dense_model, generate_factored_model, ragged

COUNTS = np.array([20.0, 50.0, 30.0])
STATES, ACTIONS = np.zeros(100, int), np.repeat([0, 1, 2], [20, 50, 30])
LOG_ODDS = np.log(COUNTS[1:] / COUNTS[0])
STANDARD_ERRORS = np.sqrt(1 / COUNTS[1:] + 1 / COUNTS[0])
FEATURES = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
ZEROS = np.zeros(2)


def build_one_state_model(rewards):
    rewards = jnp.append(rewards, jnp.array(-np.inf, rewards.dtype))
    return jb.DenseMDP(np.ones((1, 4, 1), rewards.dtype), rewards[None])


def build_logit_model(features, nonlinear_weights, params):
    """Rewards linear in the parameters, plus multiples of their product and of a square root."""
    root = jnp.sqrt(1 - nonlinear_weights[1] * params[0]) - 1
    extra = nonlinear_weights[0] * params.prod() + root
    return build_one_state_model(features @ params + jnp.array([0.0, extra, 0.0]))


def fit_logit(
    features=FEATURES,
    nonlinear_weights=ZEROS,
    start=ZEROS,
    actions=ACTIONS,
    discount=0.9999,
    **options,
):
    build = Partial(
        build_logit_model, np.array(features, float), np.array(nonlinear_weights, float)
    )
    return jb.estimate(build, np.array(start, float), STATES, actions, discount, **options)


def test_estimates_and_errors_match_the_closed_form():
    result = fit_logit()
    assert result.converged and result.identified.all()
    np.testing.assert_allclose(result.params, LOG_ODDS, atol=1e-6)
    assert result.log_likelihood == pytest.approx(COUNTS @ np.log(COUNTS / 100), abs=1e-8)
    np.testing.assert_allclose(result.standard_errors, STANDARD_ERRORS, rtol=1e-6)
    np.testing.assert_allclose(result.score_standard_errors, STANDARD_ERRORS, rtol=1e-6)
    np.testing.assert_allclose(result.covariance, np.diag(1 / COUNTS[1:]) + 1 / 20, rtol=1e-6)


def test_new_data_and_a_new_function_object_compile_nothing(caplog):
    fit_logit()
    states, actions = np.tile(STATES, 2), np.tile(ACTIONS, 2)
    build = Partial(lambda *arguments: build_logit_model(*arguments), 2 * FEATURES, ZEROS)
    with jax.log_compiles():
        result = jb.estimate(
            build, np.ones(2), states, actions, 0.5, temperature=3.0, max_iterations=99
        )
    np.testing.assert_allclose(result.params, 1.5 * LOG_ODDS, atol=1e-6)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("scales", [(1e-6, 1e6), (1e9, 1e9), (1e-6, 1e-6)])
def test_estimates_are_invariant_to_parameter_units(scales):
    result = fit_logit(FEATURES * scales)
    np.testing.assert_allclose(result.params * np.array(scales), LOG_ODDS, atol=1e-6)
    np.testing.assert_allclose(
        result.standard_errors * np.array(scales), STANDARD_ERRORS, rtol=1e-5
    )
    assert result.iterations <= 10


@pytest.mark.parametrize("start", [(30, -30), (-500, 2000), (1e4, 1e4)])
def test_converges_from_a_start_with_vanishing_likelihood(start):
    np.testing.assert_allclose(fit_logit(start=start).params, LOG_ODDS, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e6])
def test_weights_count_as_repeats(scale):
    result = fit_logit(weights=scale * np.where(ACTIONS == 0, 2, 1))
    np.testing.assert_allclose(result.params, LOG_ODDS - np.log(2), atol=1e-5)
    errors = np.sqrt((1 / COUNTS[1:] + 1 / 40) / scale)
    np.testing.assert_allclose(result.standard_errors, errors, rtol=1e-5)


@pytest.mark.parametrize("second", [0.0, 0.37], ids=["unused", "added to every reward"])
def test_a_parameter_without_effect_leaves_the_other_identified(second):
    result = fit_logit(np.c_[FEATURES[:, 0], np.full(3, second)])
    assert result.identified.tolist() == [True, False]
    assert result.params[0] == pytest.approx(np.log(2), abs=1e-6)
    for errors in (result.standard_errors, result.score_standard_errors):
        np.testing.assert_allclose(errors, [0.2, np.inf], rtol=1e-6)


def test_factors_of_a_sum_or_product_are_unidentified():
    summed, multiplied = (
        fit_logit(FEATURES[:, [0, 0]]),
        fit_logit(0 * FEATURES, nonlinear_weights=(1, 0), start=(1, 2)),
    )
    assert summed.params.sum() == pytest.approx(np.log(2), abs=1e-6)
    assert multiplied.params.prod() == pytest.approx(np.log(2), abs=1e-6)
    assert not summed.identified.any() and not multiplied.identified.any()


def test_an_action_never_taken_has_no_finite_estimate():
    result = fit_logit(weights=ACTIONS < 2)
    assert result.identified.tolist() == [True, False]
    assert result.params[0] == pytest.approx(LOG_ODDS[0], abs=1e-6)
    np.testing.assert_allclose(result.standard_errors, [STANDARD_ERRORS[0], np.inf], rtol=1e-5)


def test_a_saddle_is_not_a_maximum():
    with pytest.raises(jb.ConvergenceError, match="not a maximum"):
        fit_logit(0 * FEATURES, nonlinear_weights=(1, 0))


def test_a_step_to_an_invalid_model_is_shortened():
    result = fit_logit(FEATURES * [0, 1], nonlinear_weights=(0, 1), start=(-50, 0))
    np.testing.assert_allclose(result.params, [1 - (1 + LOG_ODDS[0]) ** 2, LOG_ODDS[1]], atol=1e-5)


def test_an_optimum_beyond_the_valid_models_fails():
    with pytest.raises(jb.ConvergenceError, match="valid for all parameters"):
        fit_logit(
            FEATURES * [0, 1], nonlinear_weights=(0, 1), weights=np.where(ACTIONS == 1, 0.01, 1)
        )


def test_iteration_limit_raises_unless_strict_is_false():
    with pytest.raises(jb.ConvergenceError, match="max_iterations"):
        fit_logit(max_iterations=1)
    result = fit_logit(max_iterations=1, strict=False)
    assert (result.status, result.iterations) == (jb.Status.ITERATION_LIMIT, 1)
    assert not result.converged and np.isfinite(result.params).all()


def test_invalid_batch_members_fail_independently():
    actions = np.random.default_rng(0).choice(ACTIONS, (6, 100))
    actions[1, 7], actions[2, 7] = 3, 4

    def refit(actions, shift):
        def build(params):
            return build_one_state_model(FEATURES @ (params + shift))

        return jb.estimate(build, ZEROS, STATES, actions, 0.9)

    results = jax.jit(jax.vmap(refit))(actions, np.arange(6.0))
    assert results.converged.tolist() == [True, False, False, True, True, True]
    assert np.isnan(results.params[1:3]).all() and not results.identified[1:3].any()
    assert (results.status[1:3] == jb.Status.INVALID_INPUT).all()
    for member in (0, 3, 4, 5):
        counts = np.bincount(actions[member])
        expected = np.log(counts[1:] / counts[0]) - member
        np.testing.assert_allclose(results.params[member], expected, atol=1e-6)


def test_optax_optimizer_fits_a_float32_pytree():
    def build(params):
        return build_one_state_model(jnp.stack([0 * params["b"], params["a"][0], params["b"]]))

    start = {"a": np.zeros(1, np.float32), "b": 0}
    optimizer = optax.partition({"a": optax.adam(0.05), "b": optax.sgd(1.0)}, {"a": "a", "b": "b"})
    result = jb.estimate(build, start, STATES, ACTIONS, 0.9, optimizer=optimizer)
    assert result.params["a"].dtype == result.log_likelihood.dtype == np.float32
    np.testing.assert_allclose([result.params["a"][0], result.params["b"]], LOG_ODDS, atol=1e-3)
    assert result.standard_errors["b"] == pytest.approx(STANDARD_ERRORS[1], rel=1e-3)


def test_functions_see_the_current_value_of_what_they_read():
    """A change of 1e-6 is too small for a check of the fitted values to detect."""
    settings = {}

    def build(params):
        return build_one_state_model(settings["features"] @ params)

    def get_temperature(params):
        return settings["temperature"][0]

    for scale, temperature in (1, 1.0), (2, 1.0), (2 + 2e-6, 1.0), (2, 3.0):
        settings.update(features=scale * FEATURES, temperature=np.array([temperature]))
        options = {"temperature": get_temperature, "standard_errors": False, "tol": 1e-8}
        result = jb.estimate(build, ZEROS, STATES, ACTIONS, 0.9, **options)
        np.testing.assert_allclose(result.params, LOG_ODDS * temperature / scale, rtol=1e-7)
    assert result.standard_errors is None


@pytest.mark.parametrize("form", ALL_FORMS)
def test_builders_of_every_form_trace_to_equal_programs(form):
    """Otherwise each call of `estimate` would compile again."""
    transitions, rewards = generate_factored_model(0)

    def build(params):
        return form(transitions * jnp.exp(params[0]), rewards + params[1])

    first, second = (trace_function(build, ZEROS) for _ in range(2))
    chex.assert_trees_all_equal_structs(first, second)


@pytest.mark.parametrize("form", ALL_FORMS)
def test_likelihood_is_invariant_to_the_value_offset_in_every_form(form):
    transitions, rewards = generate_factored_model(0)
    frequencies, values = np.isfinite(rewards) / 17, np.zeros(6)
    for _ in range(60):
        logits = rewards + 0.5 * transitions @ values
        values = logsumexp(logits, axis=1)
    family = ModelFamily(lambda _: form(transitions, rewards), 0.5, 1.0)
    likelihood = Likelihood(family, lambda x: x, frequencies, 17.0, 2.0**-53)
    warm_start = CenteredValues(np.float64(40), ZEROS, np.zeros(6))
    prediction = jax.jit(likelihood.compute_loss)(ZEROS, warm_start)[1]
    np.testing.assert_allclose(prediction.log_policy, log_softmax(logits, axis=1), atol=1e-10)
    np.testing.assert_allclose(prediction.values.offset + prediction.values.relative, values)


def build_bus_model(increments, costs):
    return jb.problems.bus_engines(costs[0], costs[1], increments)


@pytest.mark.parametrize("standard_errors", [True, False])
def test_float32_reproduces_rusts_estimates(data, standard_errors):
    """Table IX of Rust (1987). At discount 0.9999 the values are 100 times their range."""
    records = pd.read_csv(data / "rust1987.csv").query("period > 0")
    for groups, expected in ([1, 2, 3, 4], [9.7558, 2.6275]), ([4], [10.0750, 2.2930]):
        rows = records[records.group.isin(groups)]
        build = Partial(build_bus_model, np.bincount(rows.usage.astype(int)) / len(rows))
        for start in [0.0, 0.0], [10.0, 2.0], [2.0, 10.0]:
            with jax.enable_x64(False):
                arguments = np.array(start), rows.state, rows.decision, 0.9999
                result = jb.estimate(build, *arguments, standard_errors=standard_errors)
            assert result.params.dtype == np.float32
            np.testing.assert_allclose(result.params, expected, rtol=3e-4)
    if standard_errors:
        np.testing.assert_allclose(result.standard_errors, [1.351, 0.554], rtol=2e-3)


def test_transitions_discount_and_temperature_are_recovered():
    """Weights equal to the true probabilities make the truth the exact maximum."""
    (first, rewards), (second, _) = generate_dense_model(0), generate_dense_model(1)
    values, transitions = np.zeros(6), 0.3 * first + 0.7 * second
    for _ in range(200):
        logits = (rewards + 0.8 * transitions @ values) / 0.5
        values = 0.5 * logsumexp(logits, axis=1)
    weights, (states, actions) = 1000 * np.exp(log_softmax(logits, axis=1)), np.indices((6, 3))

    def build(params):
        mixing_weight = jax.nn.sigmoid(params[0])
        return ragged(mixing_weight * first + (1 - mixing_weight) * second, rewards)

    result = jb.estimate(
        build,
        (0, 0, 1),
        states,
        actions,
        lambda params: jax.nn.sigmoid(params[1]),
        temperature=lambda params: params[2],
        weights=weights,
    )
    np.testing.assert_allclose(result.params, [np.log(3 / 7), np.log(4), 0.5], atol=1e-6)
    np.testing.assert_allclose(result.values, values, atol=1e-5)
    np.testing.assert_allclose(result.standard_errors, result.score_standard_errors, rtol=1e-5)


def test_estimates_have_no_derivative():
    def refit(weights):
        return fit_logit(weights=weights).params

    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.eval_shape(jax.jacfwd(refit), np.ones(100))


def build_labelled_model(states=("low", (0, 1), "end"), actions=("stay", "go")):
    mask, terminal = [[1, 0], [1, 1], [1, 1]], [0, 0, 1]
    mdp = jb.DenseMDP(np.ones((3, 2, 3)) / 3, np.zeros(3), mask=mask, terminal=terminal)
    return mdp.with_labels(states, actions)


def count_observations(mdp, states, actions, weights=None, labelled=None):
    return count_choices(Checks(mdp.labels), mdp.validate(), states, actions, weights, labelled)


@pytest.mark.parametrize(
    ("states", "actions", "weights"),
    [
        ([0, 1, 1], [0, 1, 1], None),
        (np.array([0.0, 1.0]), [False, True], [1, 2]),
        (["low", (0, 1), (0, 1), "end"], np.array(["stay", "go", "go", "none"]), None),
        ([[0, 1], [1, 2]], [[0, 1], [1, -1]], None),
        (pd.Series([0.0, 1.0], [7, 3]), pd.Series(["stay", "go"], [7, 3]), pd.Series([1, 2])),
        (np.uint8([0, 1, 9]), [0, 1, 9], [1, 2, 0]),
    ],
)
def test_equivalent_observations_give_equal_counts(states, actions, weights):
    counts = count_observations(build_labelled_model(), states, actions, weights)
    assert counts.tolist() == [[1, 0], [0, 2], [0, 0]]


def test_ambiguous_numeric_labels_need_a_marker():
    mdp = build_labelled_model(states=(1, 0, 2))
    with pytest.raises(jb.ModelError, match="jb.Label"):
        count_observations(mdp, [0], ["stay"])
    assert count_observations(mdp, [0], ["stay"], labelled=True)[1, 0] == 1
    assert count_observations(mdp, jb.Label([0]), [0])[1, 0] == 1
    assert count_observations(mdp, [0], [0], labelled=False)[0, 0] == 1
    assert count_observations(mdp, jb.Index([0]), ["stay"])[0, 0] == 1


def test_unambiguous_numeric_labels_need_no_marker():
    mdp = build_labelled_model(states=(10, 20, 30))
    assert count_observations(mdp, [20.0, 10.0], [1, 0]).tolist() == [[1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": [0, 3]}, "Row 1 .* state 3, which is not an index from 0 to 2"),
        ({"states": [-1, 1]}, "Row 0 .* state -1"),
        ({"states": [0, 0.5]}, "Row 1 .* state 0.5"),
        ({"states": [0, np.nan]}, "Row 1 .* state nan"),
        ({"states": ["low", "high"]}, "Row 1 .* state 'high'"),
        ({"actions": [0, 2]}, "Row 1 .* action 2"),
        ({"states": [1, 0]}, "Row 1 .* state 'low', action 'go', which is unavailable"),
        ({"states": [[1, 7]], "actions": [[0, 0]]}, r"Row \(0, 1\) .* state 7"),
        ({"weights": [1, -1]}, "Row 1 .* weight -1"),
        ({"actions": [0]}, "one entry for each observation"),
        ({"states": [], "actions": []}, "no observation"),
        ({"states": [2, 2]}, "no observation"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"temperature": None}, "temperature must be above 0"),
        ({"discount": 1.5}, "discount is 1.5"),
        ({"initial_params": {"a": np.nan}}, r"initial_params\['a'\] holds nan"),
        ({"initial_params": {}}, "no number"),
        ({"initial_params": np.zeros(10**6)}, "standard_errors=False"),
        ({"build": lambda params: params}, "Expected a model"),
        ({"build": build_labelled_model()}, "must be a function"),
        ({"optimizer": optax.adam}, "Optax optimiser"),
    ],
)
def test_invalid_input_raises_a_specific_error(changes, message):
    arguments = {"build": lambda _: build_labelled_model(), "initial_params": 0.0, "discount": 0.9}
    with pytest.raises(jb.ModelError, match=message):
        jb.estimate(**arguments | {"states": [0, 1], "actions": [0, 1]} | changes)
