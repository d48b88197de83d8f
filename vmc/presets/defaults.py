"""Built-in models, with defaults that follow from the structure of the Hamiltonian."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np

from ansatz.core.wrappers import unwrap
from ansatz.networks.autoregressive import Autoregressive
from ansatz.networks.deep import ResNet, Transformer
from ansatz.networks.flows import CircleFlow, CouplingFlow, GaussianFlow, RingFlow
from ansatz.networks.jastrow import Jastrow
from ansatz.networks.mixtures import WellsFlow
from ansatz.networks.rbm import RBM, SymmetricRBM
from vmc.exact.diagonalization import is_quick
from vmc.exact.product_states import is_near_classical
from vmc.exact.wells import find_wells, ground_shares, has_several_wells
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import AnyHamiltonian, Hamiltonian
from vmc.operators.signs import Signs
from vmc.presets import tiling
from vmc.sampling.settings import SampleCounts
from vmc.support.checks import Count, Index, Positive, Real, checked, pick, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, arguments_for, section, take
from vmc.symmetry.orbits import can_tabulate
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry

DType = Literal["float32", "float64", "complex64", "complex128"]

Start = Literal["auto", "random", "product"]
RealDType = Literal["float32", "float64"]
Patch = Annotated[
    list[Count] | Count, "the cells along a patch's side, or one number for each axis"
]

MOST_STEPS, FEWEST_STEPS = 1000, 300
# Images × sites, past which a default run does not project.
MOST_IMAGE_SITES = 12_000
# The hidden units that a projected step should evaluate for its Jacobian, and all steps together.
UNITS_PER_STEP = 500_000
UNITS_PER_RUN = 10**8
# A well gets a flow if it holds this share of the state, or lies this many ħω above the best.
MOST_WELLS, LEAST_SHARE, NEAR_IN_QUANTA = 8, 1e-3, 0.1


def symmetry(hamiltonian: AnyHamiltonian, signs: Signs) -> Symmetry:
    """For an RBM that must learn signs: the most symmetries that are affordable."""
    if signs.positive or not isinstance(hamiltonian, Hamiltonian):
        return Symmetry()
    if signs.excited and not is_quick(hamiltonian):  # Each sector then takes a trial.
        return Symmetry.open_in(["spin_inversion"])
    crystal, sites = hamiltonian.lattice and hamiltonian.lattice.crystal, hamiltonian.n_sites
    if crystal and sites * len(crystal.cells) > MOST_IMAGE_SITES:
        return Symmetry()
    keys = ["momentum", "point_group", "spin_inversion"]
    if not can_tabulate(hamiltonian.space):
        keys.pop()  # It doubles the cost, unless amplitudes come from a table.
    while keys:
        asked = Symmetry.open_in(keys)
        if 1 < len(Symmetries(hamiltonian, [asked]).group) <= MOST_IMAGE_SITES / sites:
            return asked
        keys.pop()
    return Symmetry()


def _units(hamiltonian: AnyHamiltonian, images: int) -> int:
    """The hidden units behind a projected step's Jacobian, at one for each site."""
    configs = min(SampleCounts.samples * images, hamiltonian.space.dimension)
    return int(configs) * hamiltonian.n_sites


def steps(hamiltonian: AnyHamiltonian, images: int) -> int:
    if images == 1:
        return MOST_STEPS
    return min(
        max(round(UNITS_PER_RUN // _units(hamiltonian, images), -2), FEWEST_STEPS), MOST_STEPS
    )


def _fitted(
    hamiltonian: Hamiltonian, signs: Signs, dtype: str | None, bias: bool | None
) -> dict[str, Any]:
    """A positive ground state needs no phases, and is even if H is, so then it needs no biases."""
    space = hamiltonian.space
    even = signs.positive and hamiltonian.is_even and not space.total_sz and space.spin == 0.5
    return {
        "dtype": dtype or ("float32" if signs.positive else "complex64"),
        "bias": not even if bias is None else bias,
        "spin": space.spin,
    }


@checked
def rbm(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    alpha: Positive | None = None,
    dtype: DType | None = None,
    bias: bool | None = None,
    init_scale: Positive = RBM.init_scale,
    anchor: Real = RBM.anchor,
    nodes: Index | None = None,
    start: Start = "auto",
) -> RBM:
    """start: is for the run, which sets the first parameters."""
    fitted = _fitted(hamiltonian, signs, dtype, bias)
    can_change_sign = fitted["bias"] and fitted["dtype"].startswith("complex")
    nodes = int(signs.excited and can_change_sign) if nodes is None else nodes
    try:
        return RBM(alpha or RBM.alpha, init_scale=init_scale, anchor=anchor, nodes=nodes, **fitted)
    except ValueError as error:
        raise InputError(str(error)) from None


@checked
def symmetric_rbm(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    alpha: Positive = 4.0,
    dtype: DType | None = None,
    bias: bool | None = None,
    init_scale: Positive = RBM.init_scale,
    anchor: Real = RBM.anchor,
) -> SymmetricRBM:
    return SymmetricRBM(
        alpha=alpha,
        init_scale=init_scale,
        anchor=anchor,
        translations=tiling.translations(hamiltonian),
        **_fitted(hamiltonian, signs, dtype, bias),
    )


@checked
def resnet(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    patch: Patch = 1,
    width: Count = ResNet.width,
    depth: Index = ResNet.depth,
    phase: bool | None = None,
    dtype: RealDType = "float32",
) -> ResNet:
    patches, offsets, kernel = tiling.tiling(hamiltonian, patch)
    phase = not signs.positive if phase is None else phase
    return ResNet(patches, offsets, width, depth, phase, dtype, hamiltonian.space.spin, kernel)


@checked
def transformer(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    patch: Patch | None = None,
    width: Count = Transformer.width,
    depth: Index = Transformer.depth,
    heads: Count = Transformer.heads,
    phase: bool | None = None,
    dtype: RealDType = "float32",
) -> Transformer:
    patches, offsets, _ = tiling.tiling(hamiltonian, patch or 1)
    phase = not signs.positive if phase is None else phase
    try:
        return Transformer(
            patches, offsets, width, depth, phase, dtype, hamiltonian.space.spin, heads
        )
    except ValueError as error:
        raise InputError(str(error)) from None


@checked
def jastrow(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    dtype: DType | None = None,
    bias: bool | None = None,
    init_scale: Positive = Jastrow.init_scale,
) -> Jastrow:
    return Jastrow(init_scale=init_scale, **_fitted(hamiltonian, signs, dtype, bias))


@checked
def autoregressive(
    hamiltonian: Hamiltonian,
    signs: Signs,
    *,
    hidden: Count = Autoregressive.hidden,
    phase: bool | None = None,
    dtype: RealDType = "float32",
    bias: bool | None = None,
) -> Autoregressive:
    return Autoregressive(
        hidden=hidden,
        phase=not signs.positive if phase is None else phase,
        total_sz=hamiltonian.space.total_sz,
        **_fitted(hamiltonian, signs, dtype, bias),
    )


@checked
def gaussian(hamiltonian: ContinuousHamiltonian, signs: Signs) -> GaussianFlow:
    return GaussianFlow()


@checked
def coupling_flow(
    hamiltonian: ContinuousHamiltonian,
    signs: Signs,
    *,
    layers: Index = CouplingFlow.layers,
    hidden: Count = CouplingFlow.hidden,
    bumps: Count = CouplingFlow.bumps,
) -> CouplingFlow:
    return CouplingFlow(layers, hidden, bumps)


@checked
def wells_flow(
    hamiltonian: ContinuousHamiltonian,
    signs: Signs,
    *,
    wells: Count | None = None,
    layers: Index = CouplingFlow.layers,
    hidden: Count = CouplingFlow.hidden,
    bumps: Count = CouplingFlow.bumps,
) -> WellsFlow:
    if hamiltonian.space.period or not (found := find_wells(hamiltonian)):
        raise InputError(
            "kind = 'wells_flow' needs a potential on the line with a minimum, and none was found. "
            "Leave kind out."
        )
    shares = ground_shares(hamiltonian)
    # The wells' energies are rough, so one that seems a little higher may yet be the deepest.
    quantum = (found[0].widths ** -2).mean() / (2 * hamiltonian.mass)
    near = np.array([well.energy - found[0].energy for well in found]) < NEAR_IN_QUANTA * quantum
    shares = np.maximum(shares, LEAST_SHARE * near)
    count = wells or min(int((shares >= LEAST_SHARE).sum()), MOST_WELLS)
    chosen = np.resize(np.argsort(-shares.round(6), kind="stable"), count)
    return WellsFlow(
        tuple(tuple(found[k].centre.tolist()) for k in chosen),
        tuple(tuple(found[k].widths.tolist()) for k in chosen),
        tuple(np.maximum(shares[chosen], LEAST_SHARE).tolist()),
        layers,
        hidden,
        bumps,
    )


@checked
def circle_flow(
    hamiltonian: ContinuousHamiltonian,
    signs: Signs,
    *,
    layers: Count = CircleFlow.layers,
    hidden: Count = CircleFlow.hidden,
    harmonics: Count = CircleFlow.harmonics,
) -> CircleFlow:
    return CircleFlow(layers, hidden, harmonics, hamiltonian.space.period or CircleFlow.period)


@checked
def ring_flow(
    hamiltonian: ContinuousHamiltonian,
    signs: Signs,
    *,
    exponent: Positive | None = None,
    layers: Count = RingFlow.layers,
    hidden: Count = RingFlow.hidden,
    bumps: Count = RingFlow.bumps,
) -> RingFlow:
    exponent = exponent or hamiltonian.contact_exponent or RingFlow.exponent
    return RingFlow(hamiltonian.space.period or RingFlow.period, exponent, layers, hidden, bumps)


_FOR_SPINS: list[Any] = [rbm, symmetric_rbm, resnet, transformer, jastrow, autoregressive]
_FOR_COORDINATES: list[Any] = [gaussian, coupling_flow, wells_flow, circle_flow, ring_flow]
ANSATZE = {factory.__name__: factory for factory in _FOR_SPINS + _FOR_COORDINATES}


def _flow_for(hamiltonian: ContinuousHamiltonian) -> str:
    if hamiltonian.space.period:
        return "ring_flow" if hamiltonian.contact_exponent else "circle_flow"
    return "wells_flow" if has_several_wells(hamiltonian) else "coupling_flow"


def _kind(hamiltonian: AnyHamiltonian, table: Table) -> str:
    """Take the name of a built-in model from a table."""
    if isinstance(hamiltonian, Hamiltonian):
        default, factories = "rbm", _FOR_SPINS
    else:
        default, factories = take(table, "kind") or _flow_for(hamiltonian), _FOR_COORDINATES
    names = [factory.__name__ for factory in factories]
    return pick("kind =", take(table, "kind", default), [*names, "your_module:YourClass"])


def is_rbm(hamiltonian: AnyHamiltonian, table: Mapping[str, Any]) -> bool:
    with section({"ansatz": dict(table)}, "ansatz") as copy:
        return _kind(hamiltonian, copy) == "rbm"


def build(
    hamiltonian: AnyHamiltonian, signs: Signs, images: int, table: Table
) -> tuple[Any, Table]:
    """The model that a table describes, and the table in full. `images`: of its projection."""
    kind = _kind(hamiltonian, table)
    others = ["kind", "sign_rule", "chunk_size", "start_from"]
    arguments = arguments_for(ANSATZE[kind], table, ["hamiltonian", "signs"], others)
    if isinstance(hamiltonian, Hamiltonian) and kind == "rbm":
        # More hidden units where they cost little: 2 to 8 for each feature, or fewer if projected.
        per_feature = min(max(160 // hamiltonian.n_sites, 2), 8)
        if images > 1:
            per_feature = min(per_feature, max(UNITS_PER_STEP // _units(hamiltonian, images), 1))
        arguments.setdefault("alpha", float(per_feature * (hamiltonian.space.levels - 1)))
        arguments["start"] = validate("start", arguments["start"], Start)
        if arguments["start"] == "auto":
            near_classical = not signs.excited and is_near_classical(hamiltonian)
            arguments["start"] = "product" if near_classical else "random"
    if isinstance(hamiltonian, Hamiltonian) and kind == "transformer":
        arguments.setdefault("patch", tiling.default_patch(hamiltonian))
    model = ANSATZE[kind](hamiltonian, signs, **arguments)
    keys = list(inspect.signature(ANSATZE[kind]).parameters)[2:]
    return model, {"kind": kind, **{key: getattr(model, key, arguments.get(key)) for key in keys}}


def fixes_momentum(hamiltonian: AnyHamiltonian, model: Any) -> bool:
    """Whether a built-in network is invariant under some translation."""
    network, _, projection = unwrap(model)
    keeps, lattice = network.capability("is_invariant"), getattr(hamiltonian, "lattice", None)
    crystal = lattice and lattice.crystal
    if projection or not (keeps and crystal):
        return False
    shifts = np.unique(crystal.cells * crystal.periodic, axis=0)
    return any(keeps(crystal.translation(shift), False) for shift in shifts if shift.any())
