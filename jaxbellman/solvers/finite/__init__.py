"""The finite-horizon criterion."""
