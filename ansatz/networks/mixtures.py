"""A flow for each of several wells. One flow alone has to choose among them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ansatz.networks.flows import CouplingFlow, Flow
from ansatz.numerics.tracing import at_current_precision

Points = tuple[tuple[float, ...], ...]


class WellsFlow(Flow):
    """|ψ(x)|² = Σₖ πₖ pₖ((x − centreₖ) / widthₖ) / Π widthₖ, with a `CouplingFlow` for each pₖ.

    centres, widths: a row for each well. shares: the πₖ that training starts from.
    """

    centres: Points = ()
    widths: Points = ()
    shares: tuple[float, ...] = ()
    layers: int = CouplingFlow.layers
    hidden: int = CouplingFlow.hidden
    bumps: int = CouplingFlow.bumps

    @nn.compact
    def __call__(self, configs: Float[Array, "*batch sites"]) -> Float[Array, "*batch"]:
        flow = self._flow()

        def fresh(key: Array) -> PyTree:
            keys = jax.random.split(key, len(self.shares))
            return jax.vmap(lambda key: flow.init(key, configs)["params"])(keys)

        def log_density(params: PyTree, centre: Array, widths: Array) -> Array:
            log_psi = flow.apply({"params": params}, (configs - centre) / widths)
            return 2 * log_psi - jnp.log(widths).sum()  # type: ignore[operator]

        flows = self.param("flows", fresh)
        logits = self.param("logits", lambda key: jnp.asarray(np.log(self.shares), float))
        # As variables they are stored with a run, whatever a later search for the wells finds.
        centres = self.variable("wells", "centres", jnp.asarray, self.centres, float).value
        widths = self.variable("wells", "widths", jnp.asarray, self.widths, float).value
        flows, logits, centres, widths = at_current_precision((flows, logits, centres, widths))
        each = jax.vmap(log_density, out_axes=-1)(flows, centres, widths)
        return jax.nn.logsumexp(each + jax.nn.log_softmax(logits), axis=-1) / 2

    @nn.nowrap
    def draw(self, variables: PyTree, key: Array, shape: tuple[int, int]) -> Array:
        variables = at_current_precision(variables)

        def one(key: Array) -> Array:
            well_key, flow_key = jax.random.split(key)
            well = jax.random.categorical(well_key, variables["params"]["logits"])
            own = variables["params"]["flows"], variables["wells"]
            params, place = jax.tree.map(lambda leaf: leaf[well], own)
            (point,) = self._flow().draw({"params": params}, flow_key, (1, shape[1]))
            return place["centres"] + place["widths"] * point

        return jax.vmap(one)(jax.random.split(key, shape[0]))

    @nn.nowrap
    def _flow(self) -> CouplingFlow:
        return CouplingFlow(self.layers, self.hidden, self.bumps, parent=None)
