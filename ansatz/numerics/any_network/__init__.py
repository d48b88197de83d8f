"""Any network as a CPU's kernel, which evaluates 16 configurations with each instruction."""
