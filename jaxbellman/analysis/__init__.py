"""What a policy does, and how a solution depends on its parameters."""
