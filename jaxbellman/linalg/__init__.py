"""Linear operators, their solvers and the implicit derivative. Independent of MDPs."""
