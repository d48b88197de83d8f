"""Log-densities derived from sampling programs."""
