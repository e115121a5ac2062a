"""Fitting the parameters of a model to observed choices."""
