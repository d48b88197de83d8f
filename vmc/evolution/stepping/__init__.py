"""One state's way through time: its samples, its two integrators, and the choice of its steps."""
