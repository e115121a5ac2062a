"""jaxbellman, through its public API, with default options except `tol`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxbellman as jb
from experiments.benchmark import arrays
from experiments.benchmark.contenders import prepare_subprocess

jax.config.update("jax_enable_x64", True)


def list_settings(workload, model):
    return [f"JAX {jax.__version__}"]


def prepare_call(workload, model, setting):
    kind, discount, tol = workload.kind, workload.discount, workload.tol
    if kind == "fresh":
        return prepare_subprocess(
            model,
            "import jax, jaxbellman as jb; jax.config.update('jax_enable_x64', True)\n"
            f"V = jb.solve(jb.DenseMDP(P, R), {discount}, tol={tol}).values",
        )
    if kind == "protocol":
        return _prepare_protocol(model)
    if kind == "slips":
        return _prepare_jitted(_build_slip_sweep(model, discount, tol), workload.slips)
    if kind == "gradient":
        return _prepare_jitted(_build_gradient(model, workload), model.rewards)
    mdp = jax.block_until_ready(build_mdp(model))
    if kind == "discounts":
        sweep = jax.vmap(lambda mdp, discount: jb.solve(mdp, discount, tol=tol).values, (None, 0))
        return _prepare_jitted(sweep, mdp, discount)
    if kind == "finite":
        return lambda: jb.solve_finite(mdp, workload.horizon, discount).values.block_until_ready()
    if kind == "average":
        return lambda: jb.solve_average(mdp, tol=tol).bias.block_until_ready()
    return lambda: jb.solve(mdp, discount, tol=tol).values.block_until_ready()


def build_mdp(model):
    if isinstance(model, arrays.Dense):
        return jb.DenseMDP(model.transitions, model.rewards)
    if isinstance(model, arrays.Savings):
        shape = -1, len(model.chain), model.rewards.shape[1]
        return jb.FactoredMDP(model.chain, model.rewards.reshape(shape))
    if isinstance(model, arrays.Stock):
        return jb.problems.perishable_stock(model.life, model.lead_time, "fifo")
    return jb.SparseMDP(model.successors, model.probabilities, model.rewards)


def _prepare_jitted(function, *arguments):
    function, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def _build_slip_sweep(model, discount, tol):
    def compute_values(slip):
        rows = jnp.broadcast_to(jnp.stack([1 - slip, slip / 2, slip / 2]), model.successors.shape)
        mdp = jb.SparseMDP(model.successors, rows, model.rewards)
        return jb.solve(mdp, discount, tol=tol).values

    return jax.vmap(compute_values)


def _build_gradient(model, workload):
    def compute_mean_value(rewards):
        mdp = jb.SparseMDP(model.successors, model.probabilities, rewards)
        options = {"temperature": workload.temperature, "tol": workload.tol}
        values = jb.solve(mdp, workload.discount, **options).values
        return values.mean(), values

    return lambda rewards: jax.grad(compute_mean_value, has_aux=True)(rewards)[::-1]


def _prepare_protocol(model):
    lengths = np.diff(model.row_offsets)
    states = np.repeat(np.arange(lengths.size), lengths)
    pairs = states, np.arange(states.size) - model.row_offsets[states], model.transitions
    rewards = model.transitions @ model.target if model.is_reachability else model.rewards
    signed_models = {
        sign: jb.from_pairs(*pairs, sign * rewards, terminal=model.target) for sign in (-1, 1)
    }
    return lambda: [
        sign * np.asarray(jb.solve(mdp, 1.0).values)[model.initial]
        for sign, mdp in signed_models.items()
    ]
