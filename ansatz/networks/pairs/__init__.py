"""Pair-product states: their modules, the table behind their ratios, and their mean fields."""
