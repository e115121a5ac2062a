"""Grid worlds defined by text maps."""

from collections.abc import Mapping, Sequence
from textwrap import dedent
from typing import cast

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.labels import CoordinateLabels
from jaxbellman.models.sparse import SparseMDP
from jaxbellman.models.validation import as_array
from jaxbellman.problems.parameters import Scalar, with_standard_promotion

MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_EXIT_VALUES = {"G": 1, "+": 1, "-": -1, "H": 0}
_FLOOR_SYMBOLS = ".SF"


class Grid:
    """A text map, with "#" for a wall. Its other cells are the states, in row-major order.

    Args:
        layout: the rows. Indentation and empty lines are ignored. In a map without "." or "F",
            spaces are floor, unless they fill whole columns. Other spaces only separate cells.

    Attributes:
        symbols: the (rows, columns) characters.
        cells: the (S, 2) row and column of each state.
        neighbours: the (S, 4) successors under `MOVES`. A blocked move leads to the same state.

    Example:
        >>> jb.problems.Grid("S.#\\n..G").cells.shape
        (5, 2)
    """

    def __init__(self, layout: str | Sequence[str]) -> None:
        rows = _parse_rows(layout if isinstance(layout, str) else "\n".join(layout))
        self.symbols = np.array([list(row) for row in rows], "U1")
        self.cells = np.argwhere(self.symbols != "#")
        if not self.cells.size:
            raise ModelError("The map has no open cell.")
        states = np.arange(len(self.cells))
        padded = np.full(np.add(self.symbols.shape, 2), -1)
        padded[*(self.cells + 1).T] = states
        targets = np.stack([padded[*(self.cells + 1 + move).T] for move in MOVES.values()], axis=1)
        self.neighbours = np.where(targets < 0, states[:, None], targets)

    def gather_states[T: Array | np.ndarray](self, image: T) -> T:
        """Return the (S,) entries of a (rows, columns) array at the states."""
        return cast("T", image[*self.cells.T])

    def to_image(self, values: Real[ArrayLike, " S"]) -> Float[np.ndarray, "rows columns"]:
        """Arrange (S,) values in the shape of the map, with NaN at the walls."""
        image = np.full(self.symbols.shape, np.nan)
        image[*self.cells.T] = values
        return image


def _parse_rows(text: str) -> list[str]:
    lines = dedent("\n".join(text.splitlines())).strip("\n").splitlines()
    rows = [row for line in lines if (row := "".join(line.split()))]
    is_rectangular = len(set(map(len, lines))) == 1
    if is_rectangular and not {".", "F"} & set(text):
        space_columns = {tuple(symbol == " " for symbol in line) for line in lines}
        if len(space_columns) > 1:
            return [line.replace(" ", ".") for line in lines]
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            hint = " Its spaces were ignored: write '.' for floor." if " " in "".join(lines) else ""
            raise ModelError(
                f"Row {index} of the map has {len(row)} cells, not {len(rows[0])}.{hint}"
            )
    return rows


@with_standard_promotion
def grid_world(
    layout: str | Sequence[str] | Grid = "...+\n.#.-\nS...",
    slip: Scalar = 0.2,
    step_reward: Scalar | Real[ArrayLike, "rows columns"] = -0.04,
    exits: Mapping[str, Scalar] | None = None,
) -> MDP:
    """A walk on a map, with states labelled (row, column). The default is Russell and Norvig's.

    Args:
        layout: a `Grid` or its text. "#" is a wall, ".", "S" and "F" are floor, and other symbols
            are exits.
        slip: the probability of moving sideways, half to each side.
        step_reward: the reward on each floor cell: a scalar, or an array shaped like the map.
        exits: the value of each exit symbol, beside "G" and "+" (1), "-" (-1) and "H" (0).

    Returns:
        A `SparseMDP` with the actions "up", "right", "down" and "left". Models with equally many
        open cells can be stacked with `jax.tree.map`, and each keeps its own labels.

    Example:
        >>> jb.solve(jb.problems.grid_world("S.#\\n..G", slip=0), 0.9).action_of((1, 1))
        'right'
    """
    grid = layout if isinstance(layout, Grid) else Grid(layout)
    exit_values = _EXIT_VALUES | dict(exits or {})
    symbols = grid.gather_states(grid.symbols)
    for row, column in grid.cells[~np.isin(symbols, [*exit_values, *_FLOOR_SYMBOLS])][:1]:
        raise ModelError(
            f"The map has '{grid.symbols[row, column]}' at row {row}, column {column}. Use '#', "
            f"one of '{_FLOOR_SYMBOLS}{''.join(exit_values)}', or give the symbol a value in exits."
        )
    rewards, sideways = as_array(step_reward, "step_reward"), as_array(slip, "slip")
    if rewards.shape not in ((), grid.symbols.shape):
        raise ModelError(f"step_reward must be a scalar or have shape {grid.symbols.shape}.")
    rewards = grid.gather_states(rewards) if rewards.ndim else rewards
    for symbol, value in exit_values.items():
        rewards = get_array_namespace(rewards, value).where(symbols == symbol, value, rewards)
    successors = grid.neighbours[:, np.add.outer(np.arange(4), [0, 1, -1]) % 4]
    xp = get_array_namespace(sideways)
    rows = xp.broadcast_to(xp.stack([1 - sideways, sideways / 2, sideways / 2]), successors.shape)
    mdp = SparseMDP(successors, rows, rewards, terminal=np.isin(symbols, list(exit_values)))
    return mdp.attach_labels(CoordinateLabels(grid.cells.astype(np.int32), MOVES))
