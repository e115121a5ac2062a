"""Models from files and from other libraries."""
