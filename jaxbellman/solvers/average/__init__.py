"""The average-reward criterion."""
