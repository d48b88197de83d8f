"""Many runs from one config: grids and searches, on local processes or on Slurm."""
