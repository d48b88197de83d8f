"""The config of an evolution."""
