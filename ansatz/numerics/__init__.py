"""Arrays and traced programs, with no wavefunction: VJPs, chunks, shards and products.

It imports no other room.
"""
