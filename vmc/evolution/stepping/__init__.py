"""The trajectory of one state: its samples, its two integrators, and the choice of its steps."""
