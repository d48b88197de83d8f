"""The verdict read from the program, against the Cauchy–Riemann equations at a random point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import randomised

from ansatz.numerics.holomorphy import is_holomorphic

PROGRAMS = {
    "sum": lambda z, r: z + r,
    "spread sum": lambda z, r: z[:, :1] + r,
    "spread difference": lambda z, r: r - z[:1],
    "scalar times array": lambda z, r: z[0, 0] * r,
    "constant factor": lambda z, r: 0.5 * jnp.log10(z) - 1.0,
    "quotients": lambda z, r: z / r + r / z,
    "under vmap": lambda z, r: jax.vmap(lambda x: x * z + x)(r),
    "under jit": lambda z, r: jax.jit(lambda z: r * z + r)(z),
    "in a scan": lambda z, r: lax.scan(lambda c, x: (c * c * x + x, c), z[0], r)[1],
    "stable logsumexp": lambda z, r: jax.nn.logsumexp(z, b=r),
    "branch on a sign": lambda z, r: z * jnp.where(z.real > 0, 1.0, -1.0),
    "rejoined": lambda z, r: lax.complex(z.real, z.imag),
    "swapped": lambda z, r: lax.complex(z.imag, z.real),
    "one part negated": lambda z, r: lax.complex(z.real, -z.imag),
    "one part scaled": lambda z, r: lax.complex(z.real * r, z.imag),
    "two factors": lambda z, r: lax.complex(z.real * r, z.imag * r.T),
    "two constants": lambda z, r: lax.complex(z.real * 2, z.imag * 3),
    "two sources": lambda z, r: lax.complex(z.real, (z * z).imag),
    "one part dropped": lambda z, r: lax.complex(z.real, r),
    "one part transposed": lambda z, r: lax.complex(z.real, z.imag.T),
    "split activation": lambda z, r: lax.complex(jnp.tanh(z.real), jnp.tanh(z.imag)),
    "spread two ways": lambda z, r: _spread_two_ways(z[0], z[0].shape * 2),
    "a part leaves a call": lambda z, r: jax.jit(jnp.real)(z) * (1 + 1j),
    "conjugate in a scan": lambda z, r: lax.scan(lambda c, x: (c.conj() * x, c), z[0], r)[1],
    "modulus": lambda z, r: z * abs(z),
}


def _spread_two_ways(z, shape):
    real, imag = (lax.broadcast_in_dim(x, shape, (k,)) for k, x in enumerate([z.real, z.imag]))
    return lax.complex(real, imag)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_verdict_is_that_of_cauchy_and_riemann(name, x64):
    z, step, r = randomised([np.zeros((3, 3), kind) for kind in (complex, complex, float)], 1)

    @jax.jit
    def slope(direction):
        return jax.jvp(lambda z: PROGRAMS[name](z, r), (z,), (direction,))[1]

    assert is_holomorphic(PROGRAMS[name], z, r) == np.allclose(slope(1j * step), 1j * slope(step))
