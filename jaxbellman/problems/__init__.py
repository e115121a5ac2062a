"""Ready-made models. Each builder's numbers may be traced, so they can be swept or fitted."""

from jaxbellman.problems.bus import bus_engines
from jaxbellman.problems.car_rental import car_rental
from jaxbellman.problems.forest import forest
from jaxbellman.problems.grid import Grid, grid_world
from jaxbellman.problems.perishable import perishable_stock
from jaxbellman.problems.red_blue import red_blue
from jaxbellman.problems.savings import aiyagari

__all__ = [
    "Grid",
    "aiyagari",
    "bus_engines",
    "car_rental",
    "forest",
    "grid_world",
    "perishable_stock",
    "red_blue",
]
