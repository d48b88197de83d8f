"""What the other rooms share: pytrees, checks of parameters and stable logistic functions.

It imports no other room.
"""
