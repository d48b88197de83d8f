"""What a run uses where the user has not chosen: the network, the symmetry and the length.

It imports only `engine` and the rooms below that.
"""
