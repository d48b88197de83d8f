"""Whether the user's own model and potential still compute what they did when a run began."""

import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ansatz.core.wavefunction import Wavefunction
from ansatz.numerics.tracing import PortableFingerprint, fingerprint, portable_fingerprint
from samplers.support.hardware import H100, Hardware, shaped_for
from vmc.evolution.plan import EvolutionPlan
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.protocol import AnyHamiltonian
from vmc.storage.folder import INFO
from vmc.support.errors import InputError
from vmc.support.tables import Table
from vmc.training.plan import RunPlan

# A fingerprint is taken of two configurations, so no more threads than that ever showed in one.
DEVICES = [*(Hardware(is_cpu=True, memory=2**34, cores=cores) for cores in (2, 1, 0)), H100]


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("psigrad", "jax", "flax", "optax")}


class OwnCode(NamedTuple):
    """psi: None if no part of it is the user's."""

    psi: Wavefunction | None
    hamiltonian: AnyHamiltonian

    @classmethod
    def of(cls, plan: RunPlan | EvolutionPlan) -> "OwnCode":
        if isinstance(plan, RunPlan):
            psi = plan.stages[-1].prepared.psi
        elif plan.tracks[0].ladder.layouts:  # Its start is another run's, and is checked there.
            return cls(None, plan.hamiltonian)
        else:
            psi = plan.tracks[0].model(0).stage.psi
        return cls(psi.without_projection() if psi.model.fingerprint else None, plan.hamiltonian)

    def stored(self) -> Table:
        """The keys of run.json that identify it. The fingerprint is empty if all is built in."""
        digest, constants = self._portable()
        return {"versions": versions(), "fingerprint": digest, "constants": constants}

    def warnings(self, info: Table, path: Path) -> list[str]:
        """Refuse an edited model or potential. Other libraries trace the same code differently."""
        if not info["fingerprint"]:
            return []
        is_comparable = info["versions"] == versions()
        if info.get("constants") is not None:
            if self._portable().matches(info["fingerprint"], info["constants"]):
                return []
        elif info["fingerprint"] in (digests := self._exact_digests(info["fingerprint"])):
            return []
        elif len(digests) > 1 or self._portable().constants or self._has_built_in_factors:
            is_comparable = False  # Such a digest differs between machines, or between releases.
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

    @property
    def _has_built_in_factors(self) -> bool:
        return self.psi is not None and any(x.is_built_in for x in self.psi.model.networks)

    def _rows(self, psi: Wavefunction) -> jax.ShapeDtypeStruct:
        space = self.hamiltonian.space
        return jax.ShapeDtypeStruct((min(psi.chunk_size, 2), space.n_sites), space.config_dtype)

    def _portable(self) -> PortableFingerprint:
        networks = _own_factors(self.psi) if self.psi else []
        found = [portable_fingerprint(_log_psi, psi, self._rows(psi)) for psi in networks]
        if isinstance(self.hamiltonian, ContinuousHamiltonian) and self.hamiltonian.fingerprint:
            config = jax.ShapeDtypeStruct((self.hamiltonian.n_sites,), jnp.float32)
            found.append(portable_fingerprint(self.hamiltonian.given_potential, config))
        constants = [number for each in found for number in each.constants]
        return PortableFingerprint("".join(each.digest for each in found), constants)

    def _exact_digests(self, sought: str) -> set[str]:
        """What a folder with no `constants` holds, on each kind of device up to the one sought."""
        psi, of_potential = self.psi, self.hamiltonian.fingerprint
        digests = {(psi.model.fingerprint if psi else "") + of_potential}
        for device in DEVICES:
            if psi and sought not in digests:
                with shaped_for(device):
                    digests.add(fingerprint(_log_psi, psi, self._rows(psi)) + of_potential)
        return digests


def _log_psi(psi: Wavefunction, configs: jax.Array) -> jax.Array:
    return psi.network(psi.params, configs)


def _own_factors(psi: Wavefunction) -> Iterator[Wavefunction]:
    """The built-in ones are left out, since a release may compute them in another way."""
    if factors := psi.factors:
        for factor in factors:
            yield from _own_factors(factor)
    elif not psi.model.is_built_in:
        yield psi.without_projection()
