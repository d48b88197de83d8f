"""What chooses or judges by running: trials of sectors, and the verdict on a result."""
