"""The quantum geometric tensor, and its Gram matrix over the samples.

It imports only `derivatives` and the rooms below that.
"""
