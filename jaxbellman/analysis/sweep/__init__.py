"""Solves over grids of parameters."""
