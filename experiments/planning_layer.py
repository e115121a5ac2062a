"""A planner as a network's last layer, against the same network without it, on unseen mazes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from scipy.sparse import csgraph, csr_array
from tqdm import trange

import jaxbellman as jb

if __package__:
    from .common import BaseConfig, parse_arguments, write_results
else:
    from common import BaseConfig, parse_arguments, write_results

# The colour of floor, mud, wall and goal, and the expert's cost of entering each.
COLORS = np.array([[0.9, 0.9, 0.8], [0.7, 0.5, 0.3], [0.2, 0.2, 0.3], [0.1, 0.8, 0.3]])
COSTS = np.array([1, 4, np.inf, 1])
PIXELS = 3
# The receptive field has a radius of 10 cells, which covers the default maze.
DILATIONS = (1, 2, 4, 2, 1)
DISCOUNT, TEMPERATURE = 0.999, 0.5


class Config(BaseConfig):
    """Learn from images of mazes to imitate an expert, with and without a planning layer."""

    rooms: int = Field(6, ge=2, le=32)
    """Rooms along a side. A maze is 2 × rooms - 1 cells wide."""
    training_mazes: PositiveInt = 4000
    test_mazes: PositiveInt = 200
    channels: PositiveInt = 16
    steps: PositiveInt = 2000
    batch: PositiveInt = 16
    learning_rate: PositiveFloat = 0.005
    seed: NonNegativeInt = 0


class Maze(NamedTuple):
    """An image, and for each cell its true cost, whether it is the goal, and its optimal moves."""

    image: np.ndarray
    costs: np.ndarray
    goal: np.ndarray
    optimal_moves: np.ndarray


def generate_open_cells(rng, rooms):
    """Open cells: a random spanning tree of the rooms, and a few more doors to make loops."""
    cells = np.zeros((2 * rooms - 1, 2 * rooms - 1), bool)
    cells[::2, ::2] = True
    index = np.arange(rooms**2).reshape(rooms, rooms)
    sources = np.r_[index[:-1].ravel(), index[:, :-1].ravel()]
    targets = np.r_[index[1:].ravel(), index[:, 1:].ravel()]
    doors = csr_array((1 + rng.random(sources.size), (sources, targets)), (rooms**2, rooms**2))
    tree = csgraph.minimum_spanning_tree(doors).toarray()
    is_open = ((tree + tree.T)[sources, targets] > 0) | (rng.random(sources.size) < 0.2)
    cells[*np.add(np.divmod(sources[is_open], rooms), np.divmod(targets[is_open], rooms))] = True
    return cells


def generate_maze(rng, rooms, neighbours):
    """The expert's moves come from Dijkstra's algorithm, not from the planner."""
    cells = generate_open_cells(rng, rooms)
    terrain = np.where(cells, rng.random(cells.shape) < 0.2, 2)
    goal = rng.choice(np.flatnonzero(cells))
    terrain.flat[goal] = 3
    costs, states = COSTS[terrain.ravel()], np.arange(terrain.size)
    moves = np.zeros((terrain.size, terrain.size))
    moves[states[:, None], neighbours] = costs[neighbours]
    distances = csgraph.dijkstra(csgraph.csgraph_from_dense(moves.T), indices=goal)
    optimal_moves = (costs + distances)[neighbours] == distances[:, None]
    optimal_moves &= (cells.ravel() & (states != goal))[:, None]
    image = COLORS[terrain].repeat(PIXELS, 0).repeat(PIXELS, 1)
    image += rng.normal(0, 0.1, image.shape)
    return Maze(image.astype(np.float32), costs, states == goal, optimal_moves)


def initialize_network(key, channels, outputs):
    shapes = [(PIXELS, PIXELS, 3, channels), *[(3, 3, channels, channels)] * len(DILATIONS)]
    keys, initializer = jax.random.split(key, len(shapes)), jax.nn.initializers.lecun_normal()
    kernels = [
        initializer(key, shape, jnp.float32) for key, shape in zip(keys, shapes, strict=True)
    ]
    kernels.append(jnp.zeros((1, 1, channels, outputs), jnp.float32))
    return [(kernel, jnp.zeros(kernel.shape[-1], jnp.float32)) for kernel in kernels]


def apply_network(layers, images):
    """(mazes, cells, outputs), from residual convolutions over the cells."""

    def convolve(layer, x, stride=1, dilation=1):
        options = {"rhs_dilation": (dilation,) * 2, "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        return (
            lax.conv_general_dilated(x, layer[0], (stride,) * 2, "SAME", **options)
            + layer[1][None, None, None]
        )

    x = convolve(layers[0], images - 0.5, stride=PIXELS)
    for layer, dilation in zip(layers[1:-1], DILATIONS, strict=True):
        x += convolve(layer, jax.nn.relu(x), dilation=dilation)
    x = convolve(layers[-1], jax.nn.relu(x))
    return x.reshape(len(x), -1, x.shape[-1]).astype(float)


def compute_step_costs(layers, images):
    """A step costs more than its entropy can earn, so that the optimal policy terminates."""
    return TEMPERATURE * np.log(4) + jnp.exp(apply_network(layers, images)[..., 0])


def apply_planner_policy(neighbours, layers, mazes):
    """The planner knows the grid and the goal. The network must infer walls and mud."""

    def compute_log_policy(costs, goal):
        probabilities = np.ones((*neighbours.shape, 1))
        mdp = jb.SparseMDP(neighbours[..., None], probabilities, -costs[neighbours], terminal=goal)
        values = jb.solve(mdp, DISCOUNT, temperature=TEMPERATURE, tol=1e-4).values
        return jb.log_action_probabilities(mdp, values, DISCOUNT, TEMPERATURE)

    return jax.vmap(compute_log_policy)(compute_step_costs(layers, mazes.image), mazes.goal)


def apply_direct_policy(layers, mazes):
    return jax.nn.log_softmax(apply_network(layers, mazes.image))


def train_network(name, policy, layers, mazes, config):
    """Minimise the cross-entropy of the expert's moves. Returns the layers and each step's loss."""
    schedule = optax.cosine_decay_schedule(config.learning_rate, config.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def compute_loss(layers, batch):
        moves = batch.optimal_moves.astype(float)
        targets = moves / jnp.maximum(moves.sum(-1, keepdims=True), 1)
        return -jnp.sum(targets * policy(layers, batch)) / targets.sum()

    @jax.jit
    def take_step(layers, state, batch):
        value, gradient = jax.value_and_grad(compute_loss)(layers, batch)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes step counts with floats.
            updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(layers, updates), state, value

    rng, state, losses = np.random.default_rng(config.seed), optimizer.init(layers), []
    for step_index in (progress := trange(config.steps, desc=name)):
        indices = rng.integers(config.training_mazes, size=config.batch)
        layers, state, value = take_step(layers, state, Maze(*(part[indices] for part in mazes)))
        if not np.isfinite(value):
            raise SystemExit(f"The loss is {value} at step {step_index}. Lower learning_rate.")
        losses.append(float(value))
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    return layers, losses


def score_actions(actions, mazes, neighbours):
    """Over all open cells: is the move optimal, and does the policy reach the goal?"""
    starts, states = mazes.optimal_moves.any(-1), np.arange(len(neighbours))
    is_optimal = np.take_along_axis(mazes.optimal_moves, actions[..., None], -1)[..., 0]
    successors = neighbours[states, actions]
    reaches_goal = follows_shortest_path = mazes.goal
    for _ in states:
        reaches_goal = mazes.goal | (starts & np.take_along_axis(reaches_goal, successors, 1))
        follows_shortest_path = mazes.goal | (
            is_optimal & np.take_along_axis(follows_shortest_path, successors, 1)
        )
    metrics = {
        "best move": is_optimal,
        "reaches goal": reaches_goal,
        "cheapest path": follows_shortest_path,
    }
    return {name: float(hits[starts].mean()) for name, hits in metrics.items()}


def draw_results(image, costs, losses, scores):
    figure = Figure((9, 7), layout="constrained")
    (image_axes, cost_axes), (loss_axes, score_axes) = figure.subplots(2, 2)
    image_axes.imshow(image.clip(0, 1))
    image_axes.set(title="An unseen maze (goal in green, mud in brown)", xticks=[], yticks=[])
    cost_image = cost_axes.imshow(
        costs.reshape(len(image) // PIXELS, -1), "magma_r", norm=LogNorm()
    )
    cost_axes.set(title="Step costs that the network gives it", xticks=[], yticks=[])
    figure.colorbar(cost_image)
    for shift, name in zip((-0.2, 0.2), scores, strict=True):
        loss_axes.plot(losses[name], label=name, linewidth=1)
        heights = 100 * np.array(list(scores[name].values()))
        score_axes.bar_label(score_axes.bar(np.arange(3) + shift, heights, 0.4), fmt="%.1f")
    loss_axes.set(title="Training", xlabel="step", ylabel="cross-entropy of the expert's moves")
    loss_axes.legend()
    score_axes.set_xticks(range(3), list(scores[name]))
    score_axes.set(title="On unseen mazes", ylabel="% of starting cells", ylim=(0, 108))
    return figure


def main(argv: Sequence[str] | None = None) -> dict:
    config, output_directory = parse_arguments("planning_layer", Config, argv)
    width, rng = 2 * config.rooms - 1, np.random.default_rng(config.seed)
    neighbours = jb.problems.Grid(["." * width] * width).neighbours

    def generate_mazes(count):
        mazes = [generate_maze(rng, config.rooms, neighbours) for _ in range(count)]
        return Maze(*map(np.stack, zip(*mazes, strict=True)))

    training, test = generate_mazes(config.training_mazes), generate_mazes(config.test_mazes)
    trained, losses, scores = {}, {}, {}
    for name, policy, outputs in (
        ("with planner", partial(apply_planner_policy, neighbours), 1),
        ("without planner", apply_direct_policy, 4),
    ):
        layers = initialize_network(jax.random.key(config.seed), config.channels, outputs)
        trained[name], losses[name] = train_network(name, policy, layers, training, config)
        actions = np.argmax(np.asarray(jax.jit(policy)(trained[name], test)), axis=-1)
        scores[name] = score_actions(actions, test, neighbours)

    for name, metrics in scores.items():
        print(f"{name:16}", ", ".join(f"{key} {fraction:.1%}" for key, fraction in metrics.items()))
    costs = np.asarray(jax.jit(compute_step_costs)(trained["with planner"], test.image[:1]))[0]
    figure = draw_results(test.image[0], costs, losses, scores)
    results = {"unseen mazes": scores, "losses": losses}
    write_results(output_directory, "planning_layer", config, results, figure)
    return results


if __name__ == "__main__":
    main()
