"""Check the energy of a run, before and after a Lanczos step, with none of the engine.

It takes the positions of the sites from psigrad, and log ψ from the model's plain `apply` in double
precision, with no kernel and no update. The bonds, H, the Markov chains, the estimators and the
Pfaffian are its own. Any function ψ gives an upper bound, so a fault in the model itself cannot
make this one too low.

It knows the Heisenberg model of spins ½ and the Hubbard model, on a torus. It prints JSON.
"""

import argparse
import dataclasses
import itertools
import json
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import plain_pfaffian

import vmc
from ansatz.networks.pairs import tables
from samplers.support.hardware import hardware, shaped_for

LogPsi = Callable[[np.ndarray], np.ndarray]
BATCH = 4  # With many symmetries, the matrices of a larger one overflow the cache.
WARM_UP_SWEEPS = 30
LINKS = 3
FREE_KEYS = ("kind", "extent", "U", "electrons")
FIXED_KEYS: dict[str, Any] = {"model": ["heisenberg", "hubbard"], "periodic": True, "spin": 0.5}
FIXED_KEYS |= {"J": 1, "t": 1, "t2": 0, "total_sz": 0, "cell": "primitive"}


class Model(NamedTuple):
    """H = diagonal + Σ element × (swap of two entries of the configuration).

    swaps: those pairs of entries. repulsion: Hubbard's U, or None for spins.
    """

    swaps: np.ndarray
    repulsion: float | None

    def diagonal(self, s: np.ndarray) -> np.ndarray:
        if self.repulsion is None:
            return s[:, self.swaps].prod(axis=2).sum(axis=1) / 4
        return self.repulsion * ((s[:, 0::2] > 0) & (s[:, 1::2] > 0)).sum(axis=1)

    def elements(self, s: np.ndarray) -> np.ndarray:
        """For each swap. A hop has a minus sign for each fermion in the modes that it passes."""
        low, high = self.swaps.T
        differ = s[:, low] != s[:, high]
        if self.repulsion is None:
            return differ / 2
        count = np.cumsum(s > 0, axis=1)
        return -1.0 * differ * (-1) ** (count[:, high - 1] - count[:, low])

    def swapped(self, s: np.ndarray, which: np.ndarray) -> np.ndarray:
        rows, (low, high), moved = np.arange(len(s)), self.swaps[which].T, s.copy()
        moved[rows, low], moved[rows, high] = s[rows, high], s[rows, low]
        return moved


def nearest_bonds(positions: np.ndarray, periods: np.ndarray) -> np.ndarray:
    images = np.array(list(itertools.product((-1, 0, 1), repeat=len(periods)))) @ periods
    pairs = np.transpose(np.triu_indices(len(positions), 1))
    apart = positions[pairs[:, 0]] - positions[pairs[:, 1]]
    distances = np.linalg.norm(apart[:, None] + images, axis=2).min(axis=1)
    return pairs[np.isclose(distances, distances.min())]


def model_of(config: dict[str, Any]) -> tuple[Model, np.ndarray]:
    """H, and one configuration of its sector."""
    table = config["hamiltonian"]
    for key, value in (config["lattice"] | table).items():
        is_known = key in FREE_KEYS or (key in FIXED_KEYS and np.isin(value, FIXED_KEYS[key]).all())
        if not is_known:
            sys.exit(f"This check does not know {key} = {value}. It is for the plain models alone.")
    lattice = getattr(vmc.lattices, config["lattice"]["kind"])(config["lattice"]["extent"])
    bonds = nearest_bonds(lattice.positions, lattice.crystal.wraps)
    sites = np.arange(lattice.n_sites)
    if table["model"] == "heisenberg":
        return Model(bonds, None), 1 - 2 * (sites % 2)
    filled = sites[:, None] < np.array(table["electrons"])
    return Model(np.concatenate([2 * bonds, 2 * bonds + 1]), table["U"]), 2 * filled.ravel() - 1


def plain_log_psi(model: Any, params: Any, entries: int) -> LogPsi:
    params = jax.tree.map(lambda x: x.astype(np.result_type(x.dtype, np.float64)), params)
    with (
        shaped_for(dataclasses.replace(hardware(), cores=0)),  # No cores for kernels.
        mock.patch.object(tables, "_pfaffian_pivots", plain_pfaffian.pivots),
    ):
        apply = jax.jit(model.apply).lower(params, np.ones((BATCH, entries), np.int32)).compile()

    def log_psi(s: np.ndarray) -> np.ndarray:
        padded = np.resize(s, (-(-len(s) // BATCH), BATCH, s.shape[1])).astype(np.int32)
        return np.concatenate([apply(params, batch) for batch in padded])[: len(s)].astype(complex)

    return log_psi


def sweep(model: Model, log_psi: LogPsi, s: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Metropolis steps on |ψ|², one for each entry. Each proposes a random swap."""
    s, log = s.copy(), log_psi(s)
    for _ in range(s.shape[1]):
        trial = model.swapped(s, rng.integers(len(model.swaps), size=len(s)))
        (moved,) = (trial != s).any(axis=1).nonzero()
        new = log_psi(trial[moved]) if len(moved) else log[moved]
        taken = np.log(rng.random(len(moved))) < 2 * (new - log[moved]).real
        s[moved[taken]], log[moved[taken]] = trial[moved[taken]], new[taken]
    return s


class Place(NamedTuple):
    """What is known at each of some configurations s, where K = H − shift.

    hops: the part of Kψ that is off the diagonal. density: that with which s is drawn.
    guess: |Kψ/ψ|², but kept finite at the nodes of ψ.
    """

    psi: np.ndarray
    diagonal: np.ndarray
    elements: np.ndarray
    hops: np.ndarray
    k_psi: np.ndarray
    density: np.ndarray
    guess: np.ndarray

    @property
    def density_of_a_link(self) -> np.ndarray:
        """That with which s is drawn, and then a given one of its neighbours."""
        return self.density / np.count_nonzero(self.elements, axis=1)


def place(model: Model, log_psi: LogPsi, s: np.ndarray, unit: np.ndarray, shift: float) -> Place:
    """With ψ in units of exp(unit)."""
    psi, elements = np.exp(log_psi(s) - unit), model.elements(s)
    rows, which = elements.nonzero()
    around = np.repeat(psi[:, None], len(model.swaps), axis=1)  # ψ after each swap.
    around[rows, which] = np.exp(log_psi(model.swapped(s[rows], which)) - unit[rows])
    diagonal, hops = model.diagonal(s) - shift, (elements * around).sum(axis=1)
    k_psi, density = diagonal * psi + hops, (abs(psi) ** 2 + (abs(around) ** 2).mean(axis=1)) / 2
    guess = abs(k_psi) ** 2 / np.maximum(density, abs(psi) ** 2)
    return Place(psi, diagonal, elements, hops, k_psi, density, guess)


def moments(
    model: Model, log_psi: LogPsi, s: np.ndarray, shift: float, rng: np.random.Generator
) -> np.ndarray:
    """For each chain, estimates of ⟨ψ|Kⁿ|ψ⟩ for n = 0 to 3.

    Half of the samples first make a random swap, and all are weighted by the density that results.
    That reaches the places where ψ is tiny and Kψ is not.

    The last moment is a sum over the links of H, with Kψ at both ends. We guess that Kψ/ψ is the
    same at both, and draw a few links to correct that. A link can be drawn from either end.
    """
    moved = model.swapped(s, rng.integers(len(model.swaps), size=len(s)))
    unit, s = log_psi(s), np.where(rng.random((len(s), 1)) < 0.5, moved, s)
    here = place(model, log_psi, s, unit, shift)  # In units of ψ before the swap, never zero.
    psi, k_psi = here.psi, here.k_psi
    guessed = here.diagonal * abs(k_psi) ** 2 + here.guess * psi.conj() * here.hops
    found = np.real([abs(psi) ** 2, psi.conj() * k_psi, abs(k_psi) ** 2, guessed]) / here.density
    for _ in range(LINKS):
        drawn = (rng.random(here.elements.shape) * (here.elements != 0)).argmax(axis=1)
        there = place(model, log_psi, model.swapped(s, drawn), unit, shift)
        miss = k_psi.conj() * there.k_psi - (here.guess + there.guess) / 2 * psi.conj() * there.psi
        density = (here.density_of_a_link + there.density_of_a_link) / 2
        found[3] += here.elements[np.arange(len(s)), drawn] * miss.real / density / LINKS
    return found.T


def energy_after(step: float, k: np.ndarray) -> np.ndarray:
    """⟨K⟩ in the state (1 + step × K) ψ, from the moments k."""
    return (k[1] + 2 * step * k[2] + step**2 * k[3]) / (k[0] + 2 * step * k[1] + step**2 * k[2])


def with_error(step: float, by_chain: np.ndarray) -> tuple[float, float]:
    """By a jackknife over the chains, which are independent."""
    total = by_chain.sum(axis=0)
    left_out = energy_after(step, (total - by_chain).T)
    return float(energy_after(step, total)), float(left_out.std() * (len(by_chain) - 1) ** 0.5)


def check(folder: Path, chains: int, sweeps: int, seed: int) -> dict[str, Any]:
    result = json.loads((folder / "result.json").read_bytes())
    model, start = model_of(tomllib.loads((folder / "config.toml").read_text("utf-8")))
    log_psi = plain_log_psi(*vmc.load(folder), entries=len(start))
    rng, shift = np.random.default_rng(seed), result["energy"]
    by_spin = start.reshape(-1, 1 if model.repulsion is None else 2)
    s = np.array([rng.permuted(by_spin, axis=0).ravel() for _ in range(chains)])
    halves = np.zeros((2, chains, 4))
    for number in range(WARM_UP_SWEEPS + sweeps):
        s = sweep(model, log_psi, s, rng)
        if number >= WARM_UP_SWEEPS:
            halves[2 * (number - WARM_UP_SWEEPS) // sweeps] += moments(
                model, log_psi, s, shift, rng
            )
    sums, ((early, _), (late, _)) = halves.sum(axis=0), (with_error(0, x) for x in halves)
    # Any step gives an upper bound. This one is the run's own, so it owes nothing to these samples.
    step = (result["lanczos_energy"] - shift) / result["variance"]
    (before, error), (after, after_error) = with_error(0, sums), with_error(step, sums)
    return {
        "samples": chains * sweeps,
        "step": step,
        "drift_in_errors": (late - early) / (2 * error),  # Large if the chains had not settled.
        "energy": shift + before,
        "error": error,
        "lanczos_energy": shift + after,
        "lanczos_error": after_error,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of a run that ended with a Lanczos step")
    parser.add_argument("--chains", type=int, default=128)
    parser.add_argument("--sweeps", type=int, default=32, help="each gives a sample for each chain")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(json.dumps(check(args.folder, args.chains, args.sweeps, args.seed)))
