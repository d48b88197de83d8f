"""One HTML page for a run or a sweep.

It imports only `sweeps` and the rooms below that.
"""
