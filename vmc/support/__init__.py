"""What every room needs, and no physics: errors, checks of input, devices, signals.

It imports no other room.
"""
