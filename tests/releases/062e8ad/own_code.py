"""A user's own model, factor, potential and pulse, which stored runs name."""

import math

import flax.linen as nn


class Net(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, s):
        return nn.tanh(nn.Dense(self.width)(s)).sum(axis=-1)


def double_well(x, tilt=0.1):
    return ((x**2 - 1) ** 2 + tilt * x).sum()


def pulse(time):
    return 1.5 + 0.2 * math.sin(time)
