"""Neural backflow: a small network on each site, which mixes the orbitals of the sites near it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from ansatz.networks.encoding import Table
from ansatz.numerics.products import contract


class Stencil(NamedTuple):
    """The sites that each site's network sees and mixes. If i sees j, then j sees i.

    neighbours: a row for each site, which starts with itself. One past the last site is no site.
    twists: for each of those, the angle by which a twisted boundary turns the way to it.
    kinds: site i takes the weights of kind i mod `kinds`.
    classes: the number of each site's biases.
    """

    neighbours: Table
    twists: tuple[tuple[float, ...], ...]
    kinds: int
    classes: tuple[int, ...]

    @classmethod
    def of_lone_sites(cls, sites: int) -> "Stencil":
        return cls(tuple((site,) for site in range(sites)), ((0.0,),) * sites, 1, (0,) * sites)

    @property
    def width(self) -> int:
        return len(self.neighbours[0])

    def sources_and_links(self, holes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each mode: those of the same spin on these sites, and the phases of their rows."""
        sites = len(self.neighbours)
        spins = len(holes) // sites
        near, twists = (np.repeat(x, spins, axis=0) for x in (self.neighbours, self.twists))
        modes = spins * np.where(near < sites, near, 0) + np.arange(len(holes))[:, None] % spins
        links = (near < sites) * np.exp(1j * np.where(holes[:, None], -twists, twists)).round(14)
        return modes.astype(np.int32), np.real_if_close(links)


def site_states(configs: Array, spins: int) -> Int[Array, "*batch sites"]:
    """n, or n↑ + 2n↓."""
    occupied = (configs > 0).astype(jnp.int32).reshape(*configs.shape[:-1], -1, spins)
    return occupied[..., 0] if spins == 1 else occupied[..., 0] + 2 * occupied[..., 1]


class Backflow(NamedTuple):
    """On each site, outputs = readout · (θ + √(1 + θ²)), with θ = bias + Σ embedding[state seen].

    The first output adds to log ψ. Then come, for each spin, the changes of the weights with which
    the row of that mode takes those of its neighbours. An output may have an imaginary part.
    """

    biases: Float[Array, "sites hidden"]
    embedding: Float[Array, "kinds width states hidden"]
    readout: Float[Array, "kinds outputs parts hidden"]

    def __call__(
        self, stencil: Stencil, configs: Array
    ) -> tuple[Inexact[Array, " batch"], Inexact[Array, "batch modes width"]]:
        (kinds, width, options, hidden), batch = self.embedding.shape, len(configs)
        states = jnp.pad(site_states(configs, options // 2), ((0, 0), (0, 1)), constant_values=-1)
        seen = states[:, np.array(stencil.neighbours, np.int32)]
        seen = jax.nn.one_hot(seen, options, dtype=self.biases.dtype)
        seen = seen.reshape(batch, -1, kinds, width * options)
        theta = contract("bckx,kxh->bckh", seen, self.embedding.reshape(kinds, -1, hidden))
        theta += self.biases.reshape(-1, kinds, hidden)
        parts = contract("bckh,koph->bckop", theta + jnp.sqrt(1 + theta**2), self.readout)
        outputs = _joined(parts)
        return outputs[..., 0].sum(axis=(1, 2)), outputs[..., 1:].reshape(batch, -1, width)

    def at_sites(
        self, stencil: Stencil, config: Array, sites: Int[Array, " some"]
    ) -> tuple[Inexact[Array, " some"], Inexact[Array, "some spins width"]]:
        """The outputs of a few sites, in one configuration."""
        kinds, width, options, _ = self.embedding.shape
        states = jnp.pad(site_states(config, options // 2), (0, 1), constant_values=options)
        embedding = jnp.pad(self.embedding, ((0, 0), (0, 0), (0, 1), (0, 0)))  # For no site.
        seen, kind = states[jnp.array(stencil.neighbours, jnp.int32)[sites]], sites % kinds
        theta = self.biases[sites] + embedding[kind[:, None], jnp.arange(width), seen].sum(axis=1)
        hidden = theta + jnp.sqrt(1 + theta**2)
        outputs = _joined((self.readout[kind] * hidden[:, None, None]).sum(axis=-1))
        return outputs[:, 0], outputs[:, 1:].reshape(len(sites), -1, width)


def _joined(parts: Array) -> Array:
    """From a last axis with the real part, and any imaginary one."""
    return parts[..., 0] if parts.shape[-1] == 1 else jax.lax.complex(parts[..., 0], parts[..., 1])


def row_weights(changes: Array, links: Array) -> Array:
    """With no changes, the row of a mode is its own."""
    return (np.eye(1, links.shape[-1], dtype=links.dtype) + changes.astype(links.dtype)) * links
