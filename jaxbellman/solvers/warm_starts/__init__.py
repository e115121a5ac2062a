"""First iterates that cost less than Newton steps would. The loop certifies what they reach."""
