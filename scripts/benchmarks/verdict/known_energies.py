"""Ground-state energies that owe nothing to a variational run: free fermions, and TeNPy's DMRG."""

import logging
import warnings

import numpy as np

import vmc


def ising_ring(sites: int, h: float) -> float:
    """Of −Σ ZZ − h Σ X on a ring."""
    momenta = np.pi * (2 * np.arange(sites) + 1) / sites
    return float(-np.sqrt(1 + h**2 - 2 * h * np.cos(momenta)).sum())


def open_xy_chain(fields: np.ndarray, along: np.ndarray, across: np.ndarray) -> float:
    """Of −Σ (along · AᵢAᵢ₊₁ + across · BᵢBᵢ₊₁) − Σ field · Cᵢ, for the three Pauli matrices."""
    couplings = np.diag(fields) + np.diag(along, 1) + np.diag(across, -1)
    return float(-np.linalg.svdvals(couplings).sum())


def dmrg(hamiltonian: vmc.Hamiltonian, start: list[str], bond_dimension: int = 64) -> float:
    """start: "up" or "down" for the sites in turn, which fixes any conserved Sᶻ."""
    from tenpy.algorithms.dmrg import run
    from tenpy.models.lattice import Chain
    from tenpy.models.model import CouplingModel, MPOModel
    from tenpy.networks.mps import MPS
    from tenpy.networks.site import SpinSite

    logging.getLogger("tenpy").setLevel(logging.ERROR)
    sites, conserves = hamiltonian.n_sites, hamiltonian.space.total_sz is not None
    site = SpinSite(hamiltonian.space.spin, "Sz" if conserves else "None")
    lattice = Chain(sites, site, bc="open", bc_MPS="finite")
    terms, constant = CouplingModel(lattice), 0.0
    for coupling, factors in hamiltonian.operator.terms:
        symbols = [symbol for symbol, _ in factors]
        strength = coupling.real * 2 ** sum(symbol in "XYZ" for symbol in symbols)
        names = [[{"X": "Sx", "Y": "Sy", "Z": "Sz"}.get(symbol, symbol) for symbol in symbols]]
        if conserves and symbols[:1] in (["Sx"], ["Sy"]):  # Each is half of SˣSˣ + SʸSʸ.
            names, strength = [["Sp", "Sm"], ["Sm", "Sp"]], strength / 4
        if not factors:
            constant += strength
            continue
        for product in names:
            placed = [(name, [at, 0]) for name, (_, at) in zip(product, factors, strict=True)]
            terms.add_local_term(strength, placed)
    pattern = (start * sites)[:sites]
    psi = MPS.from_product_state(lattice.mps_sites(), pattern, unit_cell_width=sites)
    options = {"mixer": True, "max_E_err": 1e-8, "max_sweeps": 30, "max_trunc_err": 1e-3}
    options |= {"trunc_params": {"chi_max": bond_dimension, "svd_min": 1e-7}}  # type: ignore[dict-item]
    with warnings.catch_warnings(action="ignore"):
        return constant + float(run(psi, MPOModel(lattice, terms.calc_H_MPO()), options)["E"].real)
