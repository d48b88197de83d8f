"""A small network on the surroundings of each site."""
