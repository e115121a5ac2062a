"""All that is specific to a platform, to XLA or to private JAX API."""
