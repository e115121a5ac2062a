"""The forms a model can take, behind the interface in `base`."""
