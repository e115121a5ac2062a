"""Graph algorithms on the host: components, end components, orderings and aggregation."""
