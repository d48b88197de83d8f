"""Fast updates of restricted Boltzmann machines."""
