"""The built-in wavefunctions, with their fast paths.

It imports only `derivatives` and the rooms below that.
"""
