"""Whether the user's own model and potential still compute what they did when a run began."""

import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.tracing import PortableFingerprint, portable_fingerprint
from vmc.evolution.plan import EvolutionPlan
from vmc.operators.protocol import AnyHamiltonian
from vmc.storage.folder import INFO
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.training.plan import RunPlan


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("psigrad", "jax", "flax", "optax")}


class OwnCode(NamedTuple):
    """psi: None if no part of it is the user's."""

    psi: Wavefunction | None
    hamiltonian: AnyHamiltonian

    @classmethod
    def of(cls, plan: RunPlan | EvolutionPlan) -> "OwnCode":
        psi = plan.own_psi
        own = psi.without_projection() if psi and psi.model.fingerprint else None
        return cls(own, plan.hamiltonian)

    def stored(self) -> Table:
        """The keys of run.json that identify it. The fingerprint is empty if all is built in."""
        digest, constants = self.portable()
        return {"versions": versions(), "fingerprint": digest, "constants": constants}

    @staticmethod
    def edit_warnings(is_comparable: bool, path: Path) -> list[str]:
        """Refuse an edited model or potential. Other libraries trace the same code differently."""
        if not is_comparable:
            return [
                f"{path} was started with other versions of the libraries, so there is no telling "
                "whether your own model or potential has been edited since. Make sure that it has "
                "not."
            ]
        raise InputError(
            f"Your own model or potential computes something else than when {path} was started. "
            f"Restore it, or start another run. If the edit changes no value, set the fingerprint "
            f'in {INFO} to "".'
        )

    def rows(self, psi: Wavefunction) -> jax.ShapeDtypeStruct:
        space = self.hamiltonian.space
        return jax.ShapeDtypeStruct((min(psi.chunk_size, 2), space.n_sites), space.config_dtype)

    def portable(self) -> PortableFingerprint:
        networks = _own_factors(self.psi) if self.psi else []
        found = [portable_fingerprint(network_log, psi, self.rows(psi)) for psi in networks]
        if self.hamiltonian.fingerprint:
            config = jax.ShapeDtypeStruct((self.hamiltonian.n_sites,), jnp.float32)
            found.append(portable_fingerprint(self.hamiltonian.given_potential, config))
        constants = [number for each in found for number in each.constants]
        return PortableFingerprint("".join(each.digest for each in found), constants)


def network_log(psi: Wavefunction, configs: jax.Array) -> jax.Array:
    return psi.network(psi.params, configs)


def _own_factors(psi: Wavefunction) -> Iterator[Wavefunction]:
    """The built-in ones are left out, since a release may compute them in another way."""
    if factors := psi.factors:
        for factor in factors:
            yield from _own_factors(factor)
    elif not psi.model.is_built_in:
        yield psi.without_projection()
