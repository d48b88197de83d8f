"""The built-in states of fermions: their keys, their mean fields, and the stages of each effort."""
