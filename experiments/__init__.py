"""Runnable studies: `python -m experiments.NAME [configs/NAME.toml]`."""
