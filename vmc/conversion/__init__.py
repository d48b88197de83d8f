"""Other programs' input files, as configs."""
