"""The timed workloads, and solver-independent error bounds for their results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import sparse, special
from scipy.sparse.linalg import spsolve

from experiments.benchmark import families
from experiments.benchmark.arrays import Protocol, Stock


@dataclass(frozen=True)
class Workload:
    """`kind` names the task. A `headline` row counts towards the geometric mean."""

    title: str
    kind: str
    model: Callable
    discount: float | np.ndarray
    target: float
    headline: bool = True
    tol: float = 1e-6
    slips: np.ndarray | None = None
    temperature: float | None = None
    horizon: int | None = None


def get_workloads(data: Path | None, scale: float = 1) -> dict[str, Workload]:
    """Return every workload by name. `scale` multiplies the model sizes."""

    def rescale(family, size, *arguments):
        return lambda: family(max(8, round(size * scale)), *arguments)

    def shuffle_workload(row):
        model = lambda: row.model().shuffle_states()  # noqa: E731
        return replace(row, title=f"{row.title}, shuffled", model=model, target=1, headline=False)

    dense = rescale(families.build_dense_random, 2000, 10)
    tiny = rescale(families.build_dense_random, 64, 4)
    large = rescale(families.build_sparse_random, 100_000, 8, 8)
    savings = rescale(families.build_savings, 500, 7)
    maze, discounts = rescale(families.build_maze, 60), np.linspace(0.9, 0.999, 64)
    medium = rescale(families.build_sparse_random, 10_000, 8, 8)
    rows = {
        "dense": Workload("Dense, 2,000 states", "solve", dense, 0.99, 1.5),
        "tiny": Workload("Dense, 64 states", "solve", tiny, 0.99, 2),
        "sparse": Workload("Sparse, 100,000 states", "solve", large, 0.99, 2),
        "maze": Workload("Maze, 300 × 300", "solve", rescale(families.build_maze, 300), 0.999, 6),
        "tandem": Workload("Tandem queues", "solve", rescale(families.build_tandem, 200), 0.999, 4),
        "queue": Workload("One queue", "solve", rescale(families.build_queue, 10_000), 0.9999, 2),
        "dense-discounts": Workload("64 discounts, dense", "discounts", dense, discounts, 6),
        "maze-discounts": Workload("64 discounts, maze", "discounts", maze, discounts, 5),
        "slips": Workload(
            "1,024 slip levels, maze", "slips", rescale(families.build_maze, 8), 0.99, 5,
            slips=np.linspace(0.01, 0.5, 1024),
        ),
        "gradient": Workload("Value and gradient", "gradient", maze, 0.99, 10, temperature=0.1),
        "savings": Workload("Savings, factored", "solve", savings, 0.98, 6),
        "stock": Workload(
            "Perishable stock, functional", "stock", lambda: Stock(4 if scale == 1 else 2, 2),
            0.99, 20, tol=1e-4,
        ),
        "finite": Workload("Finite horizon", "finite", medium, 1.0, 2, horizon=100),
        "average": Workload("Average reward", "average", medium, 1.0, 2),
        "fresh": Workload("Fresh process", "fresh", tiny, 0.99, 1),
    }  # fmt: skip
    for path in sorted(data.glob("qvbs/*.npz")) if data else ():
        name, read = path.stem.split("_")[0], lambda path=path: Protocol.read_file(path)
        rows[name] = Workload(f"QVBS {name}", "protocol", read, 1.0, 1)
    secondary = {
        "inventory": (
            "Inventory, 20,000 levels",
            rescale(families.build_inventory, 20_000),
            0.995,
        ),
        "wear": ("Three wearing parts", rescale(families.build_wear, 36), 0.998),
        "roads": ("Road network", rescale(families.build_roads, 30_000), 0.995),
        "epidemic": ("Epidemic", rescale(families.build_epidemic, 250), 0.998),
        "tree": ("Search tree", rescale(families.build_search_tree, 131_071), 0.99),
        "tracking": ("Tracking, dense", rescale(families.build_tracking, 1500), 0.99),
    }
    rows |= {
        name: Workload(t, "solve", *arguments, 1, False)
        for name, (t, *arguments) in secondary.items()
    }
    names = (
        "sparse",
        "maze",
        "tandem",
        "queue",
        *(name for name in secondary if name != "tracking"),
    )
    return rows | {f"{name}-shuffled": shuffle_workload(rows[name]) for name in names}


def compute_error(workload: Workload, model, result) -> float:
    """Return an error bound or, for a protocol, the relative error against published values."""
    discount, kind = workload.discount, workload.kind
    if kind == "protocol":
        return np.abs(np.asarray(result) / model.published_extremes - 1).max()
    if kind == "gradient":
        return _compute_soft_error(model, discount, workload.temperature, *map(np.asarray, result))
    values = np.asarray(result)
    if kind == "discounts":
        return max(
            _compute_error_bound(model, *pair) for pair in zip(values, discount, strict=True)
        )
    if kind == "slips":
        pairs = zip(values, workload.slips, strict=True)
        return max(
            _compute_error_bound(families.replace_slip(model, slip), v, discount)
            for v, slip in pairs
        )
    if kind == "average":
        return np.ptp(_compute_backup(model, values, 1) - values) / 2
    if kind == "finite":
        steps = zip(values[:-1], values[1:], strict=True)
        return sum(
            np.abs(_compute_backup(model, following, discount) - current).max()
            for current, following in steps
        )
    return _compute_error_bound(model, values, discount)


def _compute_backup(model, values, discount):
    if isinstance(model, Stock):
        return model.compute_backup(values, discount)
    return (model.rewards + discount * model.compute_expected_values(values)).max(1)


def _compute_error_bound(model, values, discount):
    return np.abs(_compute_backup(model, values, discount) - values).max() / (1 - discount)


def _compute_soft_error(model, discount, temperature, values, gradient):
    """Return the larger of the values' error bound and the error in the gradient of their mean."""
    state_count, action_count = gradient.shape
    logits = (model.rewards + discount * model.compute_expected_values(values)) / temperature
    residual = temperature * special.logsumexp(logits, axis=1) - values
    policy = special.softmax(logits, axis=1)
    policy_matrix = sparse.kron(sparse.eye(state_count), np.ones((1, action_count))).multiply(
        policy.ravel()
    )
    system = sparse.eye(state_count) - discount * policy_matrix @ model.to_matrix()
    occupancy = spsolve(system.T.tocsc(), np.full(state_count, 1 / state_count))
    gradient_error = np.abs(occupancy[:, None] * policy - gradient).max()
    return max(np.abs(residual).max() / (1 - discount), gradient_error)
