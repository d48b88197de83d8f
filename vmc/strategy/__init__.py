"""What chooses or judges by running: the sectors to train in, and the verdict on the result.

It imports only `training` and the rooms below that.
"""
