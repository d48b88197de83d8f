"""What evolves: the start, and the model that moves away from it."""
