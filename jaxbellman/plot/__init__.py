"""Plots of solutions and solvers.

Each function draws on `ax`, or on a new figure, and returns the Matplotlib `Figure`. None of them
uses pyplot or its backend: call `figure.savefig(path)`, or pass axes made by pyplot.
"""

from jaxbellman.plot.grids import grid_values
from jaxbellman.plot.iteration import cobweb, convergence
from jaxbellman.plot.trees import game_tree
from jaxbellman.plot.values import heat_map, state_values, values_against

__all__ = [
    "cobweb",
    "convergence",
    "game_tree",
    "grid_values",
    "heat_map",
    "state_values",
    "values_against",
]
