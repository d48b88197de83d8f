"""What guides the walkers, and where they start. It is settled once, from samples of the state."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ansatz.core.wavefunction import Wavefunction, bind
from ansatz.numerics.chunking import map_chunks
from ansatz.numerics.inspection import flop_count, rows_like
from samplers.support.hardware import hardware
from vmc.engine.trained import Trained
from vmc.families.costs import MULTIPLICATIONS
from vmc.observables.drawing import BatchSeries
from vmc.operators.matrix_elements import MatrixElements
from vmc.operators.on_lattice import LatticeHamiltonian
from vmc.operators.spin_estimator import ConnectedElements, SpinEstimator
from vmc.projection.by_kernel import for_kernel
from vmc.projection.fitting import FEWEST_SAMPLES, MOST_FEATURES, JastrowFit, Ratios
from vmc.projection.jastrow import JastrowGuide
from vmc.projection.step import SLOWING, rates_and_potential, walk_of
from vmc.projection.symmetries import Symmetries
from vmc.support import activity
from vmc.support.devices import compiled
from vmc.support.errors import InputError

GuideChoice = Literal["auto", "state", "jastrow"]

# d is at least this share of the mean rate, so that a poor first E cannot make it vanish.
LEAST_RATE_SHARE = 0.3
# The spread of the log of the weights at which walkers are resampled.
WEIGHT_SPREAD = 0.7
# Past the most, a determinant's cache would drift.
FEWEST_HOPS, MOST_HOPS = 4, 40
# One hop of a projected pair state launches a thousand kernels.
MOST_GPU_HOPS = 6
# Seconds of plain JAX for each entry of H's tables that a hop reads.
SECONDS_PER_ENTRY = 8e-9
# Samples that no fit has seen, on which the guides are compared.
TESTED_SAMPLES = 128
# A state with more of its ratios out of bounds than this is no guide to be trusted.
SHARE_OF_HOLES = 0.01
# A GPU's plain hop is budgeted like a CPU's kernel, which is about this much faster than its plain.
GPU_GAIN = 20


class Guide(NamedTuple):
    """A guide, and what its samples say about the walk.

    name: "state" is the trained state, and "jastrow" a Jastrow factor fitted to it. "mended" is
        |ψ| plus exp(`log_floor`) times that factor, which has no zero that ψ may have.
    energy: a first E, less H's constant. pace: the hops in a unit of imaginary time.
    noise: about error² × walkers × imaginary time. seconds: of one core, for a hop.
    hops: between two resamplings.
    """

    name: str
    log_floor: float
    energy: float
    least_rate: float
    pace: float
    noise: float
    seconds: float
    hops: int


class Start(NamedTuple):
    """configs: samples of the state, with equal weights. jastrow: if the guide needs it."""

    guide: Guide
    jastrow: JastrowGuide | None
    configs: np.ndarray


def _mended_log(params: tuple[Wavefunction, JastrowGuide, Array], configs: Array) -> Array:
    psi, jastrow, log_floor = params
    own = jnp.nan_to_num(psi.network(psi.params, configs).real, nan=-jnp.inf, neginf=-jnp.inf)
    return jnp.logaddexp(own, jastrow(configs) + log_floor)


def amplitudes_of(name: str, log_floor: float, trained: Trained, jastrow: Any) -> Any:
    """The guide of this name, as the plain walk takes it."""
    psi = jax.device_get(trained.state.psi)
    if name != "mended":
        return jastrow if name == "jastrow" else psi
    configs = jnp.asarray(np.asarray(trained.state.walkers.configs)[:2])
    return bind(_mended_log, (psi, jastrow, np.float64(log_floor)), configs, psi.chunk_size)


@compiled
def _connected(elements: MatrixElements, guide: Any, configs: Array) -> ConnectedElements:
    def of_chunk(configs: Array) -> ConnectedElements:
        sizes, path = elements.off_diagonal(configs).T, walk_of(guide, elements)
        ratios = path.ratios(path.start(configs), configs, sizes != 0)
        return ConnectedElements(elements.diagonal(configs).real, sizes, ratios)

    return map_chunks(of_chunk, configs, SpinEstimator(elements).chunk_size)


@compiled
def _log_moduli(psi: Wavefunction, jastrow: JastrowGuide, configs: Array) -> tuple[Array, Array]:
    return psi.log_network(configs).real, jastrow(configs)


def _samples(trained: Trained, count: int, rng: np.random.Generator) -> np.ndarray:
    """Of |ψ|², in a random order, from the program that training has compiled."""
    stage, batches = trained.stage, list[Any]()
    series = BatchSeries(stage.step_plan, trained.state, stage.sampling.thermalization)
    while not batches or (len(batches) * stage.sampling.samples < 2 * count):
        batches.append(series.next()[0])
    configs, weights = (np.concatenate([x[part] for x in batches]) for part in (0, 1))
    teeth = (np.arange(count) + rng.random()) * weights.sum() / count
    return rng.permutation(configs[np.searchsorted(np.cumsum(weights)[:-1], teeth, "right")])


def most_hops(hamiltonian: LatticeHamiltonian, guide_name: str) -> int:
    most = MOST_HOPS if hardware().is_cpu or guide_name == "jastrow" else MOST_GPU_HOPS
    return int(np.clip(hamiltonian.n_sites // 2, FEWEST_HOPS, most))


def _described(
    name: str, hamiltonian: LatticeHamiltonian, found: ConnectedElements, is_exact: bool
) -> Guide:
    """With no cost yet. E_loc is taken to forget in a time of 1 / `energy_scale`."""
    rates, potential = rates_and_potential(*found, is_exact)
    energies = potential - rates.sum(axis=1)
    is_sound = np.isfinite(energies)
    rates, potential, energies = rates[is_sound], potential[is_sound], energies[is_sound]
    scale = hamiltonian.energy_scale
    energy = float(energies.clip(*np.quantile(energies, [0.02, 0.98])).mean())
    least_rate = max(LEAST_RATE_SHARE * float(np.median(rates.sum(axis=1))), 1e-3 * scale)
    paces = SLOWING * np.maximum(potential - energy, least_rate)
    # Near a node E_loc is huge, and so is d. Their ratio is what changes a weight.
    spread, pace = float(np.std((energies - energy) / paces)), float(np.median(paces))
    hops = int(
        np.clip(WEIGHT_SPREAD / max(spread, 1e-9), FEWEST_HOPS, most_hops(hamiltonian, name))
    )
    return Guide(name, 0.0, energy, least_rate, pace, 2 * (spread * pace) ** 2 / scale, 0.0, hops)


def _plain_seconds(hamiltonian: LatticeHamiltonian) -> float:
    return SECONDS_PER_ENTRY * hamiltonian.elements.entries_per_config


def seconds_per_energy(trained: Trained, has_fast_updates: bool = True) -> float:
    """Of one core, as modelled."""
    hamiltonian, psi = trained.spin_hamiltonian, trained.stage.psi
    if has_fast_updates and trained.seconds_per_energy:
        return trained.seconds_per_energy
    rows = rows_like(trained.state.walkers.configs, 16)
    forward = flop_count(lambda psi, rows: psi.network(psi.params, rows), psi, rows) / 16
    # About half of the moves are possible in any one configuration.
    return _plain_seconds(hamiltonian) + len(hamiltonian.elements.moves) * forward / MULTIPLICATIONS


def _trusted_sizes(found: ConnectedElements, hamiltonian: LatticeHamiltonian) -> np.ndarray:
    """|⟨s|H|s′⟩|, or 0 where no ground state could have the ratio that the trained one has.

    With no sign problem, (V(s) − E₀) ψ(s) is a sum of the positive |⟨s|H|s′⟩| ψ(s′). That bounds
    each ratio from above, and from below by way of the move back.
    """
    sizes, ratios = abs(found.elements), abs(found.ratios)
    energy = np.median(np.nan_to_num(found.diagonal - (sizes * ratios).sum(axis=1)))
    slack = 2 * hamiltonian.elements.moves.sites.shape[1] * hamiltonian.energy_scale
    most = np.maximum(found.diagonal - energy, 0)[:, None] + slack
    return np.where((sizes * ratios < most) & (sizes < ratios * most), sizes, 0)


def _is_never_zero(psi: Wavefunction, configs: np.ndarray) -> bool:
    """A built-in model with a real log ψ has no zero."""
    is_complex = jnp.issubdtype(psi.network_dtype(rows_like(configs, 1)), jnp.complexfloating)
    return psi.model.is_built_in and not is_complex


def candidates(
    trained: Trained, symmetries: Symmetries, is_exact: bool, choice: GuideChoice, seed: int
) -> list[Start]:
    """The guides that may serve. With a sign problem only the state has the signs."""
    hamiltonian, rng = trained.spin_hamiltonian, np.random.default_rng([seed, 0])
    space, elements = hamiltonian.space, hamiltonian.traceless_elements
    psi = jax.device_get(trained.state.psi)
    fit = (
        JastrowFit(symmetries)
        if is_exact and space.n_sites * space.levels <= MOST_FEATURES
        else None
    )
    if choice == "jastrow" and not fit:
        raise InputError(
            f"A Jastrow guide is for a model with no sign problem, and with at most "
            f"{MOST_FEATURES} levels on all of its sites. Leave guide out."
        )
    activity.doing("sampling the trained state")
    configs = _samples(
        trained, (fit.samples_wanted if fit else FEWEST_SAMPLES) + TESTED_SAMPLES, rng
    )
    found = jax.device_get(_connected(elements, psi, configs if fit else configs[:TESTED_SAMPLES]))
    state = _described("state", hamiltonian, found, is_exact)
    state = state._replace(seconds=seconds_per_energy(trained, has_fast_updates=True))
    if not fit:
        return [Start(state, None, configs)]

    activity.doing("fitting a Jastrow factor to the trained state")
    sizes, tested = _trusted_sizes(found, hamiltonian), configs[:TESTED_SAMPLES]
    data = Ratios(*(x[TESTED_SAMPLES:] for x in (configs, sizes, abs(found.ratios))))
    jastrow = fit(data, elements.moves, rng)
    misfits = np.subtract(*jax.device_get(_log_moduli(psi, jastrow, tested)), dtype=float)
    own = jax.device_get(_connected(elements, jastrow, tested))
    fitted = _described("jastrow", hamiltonian, own, is_exact)
    kernel = for_kernel(jastrow, elements, space)
    seconds = kernel.seconds_per_hop if kernel else _plain_seconds(hamiltonian)
    fitted = fitted._replace(seconds=seconds if hardware().is_cpu else seconds / GPU_GAIN)

    has_holes = bool((sizes != abs(found.elements)).mean() > SHARE_OF_HOLES)
    if not has_holes:  # Weights must make up for the misfit, at a cost that is exponential in it.
        fitted = fitted._replace(noise=fitted.noise * math.exp(min(4 * misfits.var(), 50)))
    if has_holes or not _is_never_zero(psi, configs):
        state = state._replace(
            name="mended",
            log_floor=float(misfits.mean() - 1 - 2 * misfits.std()),
            least_rate=max(state.least_rate, fitted.least_rate),
            seconds=seconds_per_energy(trained, has_fast_updates=False),
        )
    guides = {"state": [state], "jastrow": [fitted], "auto": [fitted] + [state] * (not has_holes)}
    configs = _disturbed(configs, hamiltonian, rng)
    return [Start(each, jastrow, configs) for each in guides[choice]]


def _disturbed(
    configs: np.ndarray, hamiltonian: LatticeHamiltonian, rng: np.random.Generator
) -> np.ndarray:
    """Half of them with one site changed, if the space allows that.

    H may conserve a parity or a number that the space leaves open. No walker can change that, and
    the state may lie in the wrong sector. Walkers in the lowest one will outgrow the others.
    """
    space, moved, rows = hamiltonian.space, configs.copy(), np.arange(0, len(configs), 2)
    sites = rng.integers(space.n_sites, size=len(rows))
    moved[rows, sites] += rng.choice([-2, 2], len(rows))
    moved = np.where(abs(moved) <= space.values[:, -1], moved, configs)
    return np.where(space.holds(moved)[:, None], moved, configs)
