"""Models whose states are distributed over a device mesh."""
