"""The total-reward criterion: a discount of 1."""
