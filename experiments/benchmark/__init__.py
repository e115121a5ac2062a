"""A benchmark of jaxbellman against other solvers. Run `python -m experiments.benchmark --help`."""
