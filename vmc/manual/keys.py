"""Every table of a config, with the keys, types, defaults and meanings that define it.

A table's keys are the arguments of the function that reads it. The few that a reader takes by hand
are listed here, and a test holds the whole list to what the readers accept.
"""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vmc import lattices
from vmc.config.hamiltonian import LATTICES, MODELS, PARTICLE_KEYS
from vmc.config.stages import OPTIMIZERS, SAMPLERS
from vmc.config.terms import NOT_KEYS, bounded
from vmc.evolution.request import Integration, Measuring
from vmc.families.catalogue import FAMILIES, Factors
from vmc.families.family import Family
from vmc.families.fermions.family import SlaterFamily
from vmc.families.flows import CouplingFlowFamily
from vmc.families.networks import ResNetFamily
from vmc.families.rbm import RBMFamily
from vmc.lattices.lattice import Lattice, Removed, Twist
from vmc.manual.docstrings import Docstring
from vmc.models import continuous, particles, spins
from vmc.models.common_terms import common_terms, particle_terms
from vmc.models.disorder import disordered
from vmc.models.terms import places, term
from vmc.operators.continuous import ContinuousHamiltonian
from vmc.operators.hamiltonian import Hamiltonian
from vmc.operators.particles.hamiltonian import ParticleHamiltonian, Species
from vmc.operators.signs import SignRuleChoice
from vmc.optimizers.settings import SPRING, SR, Gradient
from vmc.runs.analysis import measure
from vmc.runs.evolve import evolve
from vmc.runs.ground_state import ground_state
from vmc.support.checks import Count, Index, Positive
from vmc.support.efforts import Effort, LanczosSteps
from vmc.sweeps.plan import Points, Range, Search, Slurm
from vmc.symmetry.quantum_numbers import Symmetry
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited
from vmc.training.request import Projecting

REQUIRED = inspect.Parameter.empty


class Key(NamedTuple):
    """default: None if the run chooses it, or if the key may simply be left out."""

    name: str
    annotation: Any
    default: Any
    meaning: str


class Choice(NamedTuple):
    """One value of `kind` or `model`, and the keys that come with it."""

    name: str
    meaning: str
    keys: list[Key]


class Section(NamedTuple):
    """A table, or the part of one that serves one class of models.

    path: its dotted name. chooser: the key that picks one of the `choices`.
    is_open: whether it takes keys of the user's own too.
    """

    path: str
    meaning: str
    keys: Sequence[Key] = ()
    choices: Sequence[Choice] = ()
    chooser: str = "kind"
    part: str = ""
    is_list: bool = False
    is_open: bool = False


def _keys_of(definition: Any, *like: Any, skip: Iterable[str] = ()) -> list[Key]:
    """Its arguments. like: definitions whose docstrings describe those that its own does not."""
    docstrings = [Docstring.of(each) for each in (definition, *like)]
    keys = []
    for name, parameter in inspect.signature(definition).parameters.items():
        if name not in (*skip, "lattice", "hamiltonian", "signs"):
            is_plain = isinstance(parameter.default, bool | int | float | str)
            default = parameter.default if is_plain or parameter.default is REQUIRED else None
            meaning = next(filter(None, (each.about(name) for each in docstrings)), "")
            keys.append(Key(name, parameter.annotation, default, meaning))
    return keys


def _like(definition: Any, **annotations: Any) -> list[Key]:
    """Keys that mean what these arguments of a public function do."""
    keys = {key.name: key for key in _keys_of(definition)}
    return [keys[name]._replace(annotation=annotation) for name, annotation in annotations.items()]


def _summary(definition: Any) -> str:
    return " ".join(Docstring.of(definition).paragraphs)


def _choices(definitions: Iterable[Any], *like: Any) -> list[Choice]:
    return [Choice(each.__name__, _summary(each), _keys_of(each, *like)) for each in definitions]


def _table(path: str, definition: Any) -> Section:
    return Section(path, _summary(definition), _keys_of(definition))


def _models(module: Any, *like: Any) -> list[Choice]:
    own = (model for model in MODELS.values() if model.__module__ == module.__name__)
    return _choices(own, *like)


def _lattice() -> Section:
    by_hand = [
        Key("without", Removed, None, "removes these sites, and numbers the others anew."),
        Key("layers", Count, None, "copies of the lattice, as for species, orbitals or a bilayer."),
        Key("twist", Twist, None, Docstring.of(Lattice.twisted).about("twist")),
        Key("own_phases", bool, None, Docstring.of(Lattice.twisted).about("own_phases")),
    ]
    meaning = "The sites, and the distances between them. This table is required."
    return Section("lattice", meaning, by_hand, _choices(LATTICES.values(), lattices.unit_cell))


def _hamiltonians() -> list[Section]:
    own_terms = "The listed terms alone. It is the default where there are terms."
    of_spins = _models(spins, Hamiltonian, common_terms)
    spin_keys = [*_like(Hamiltonian, spin=Any, total_sz=Any), *_keys_of(common_terms)]
    particle_keys = [key for key in _keys_of(ParticleHamiltonian) if key.name in PARTICLE_KEYS]
    potential = Choice(
        "module:function",
        "Σ pᵢ²/2m + V(x), for a function V of your own. It gets the table's other keys.",
        _keys_of(ContinuousHamiltonian, skip=["potential"]),
    )
    moves = Key("moves", list[dict[str, Any]], None, "terms that the chains use as their moves.")
    of_particles = _models(particles, ParticleHamiltonian, particle_terms)
    meaning = (
        "This table is required. X, Y and Z are Pauli matrices, and S are spin matrices, which are "
        "σ/2 for spin ½. Sums run over nearest bonds, and r is the distance. Any further number "
        "here is a parameter that the couplings of your own terms may name."
    )
    table = functools.partial(Section, "hamiltonian", chooser="model", is_open=True)
    return [
        table(meaning, [moves], [*of_spins, Choice("custom", own_terms, spin_keys)], part="spins"),
        table(
            "Sums run over nearest bonds, and a hop is summed over both spins.",
            [Key("species", Species, None, "the number in each part that H keeps apart.")],
            choices=[*of_particles, Choice("custom", own_terms, particle_keys)],
            part="fermions and bosons",
        ),
        table("Here ħ = 1.", choices=[*_models(continuous), potential], part="real coordinates"),
    ]


def _terms() -> list[Section]:
    where = _keys_of(places)
    own = _keys_of(term, skip=NOT_KEYS) + where
    return [
        Section("hamiltonian.terms", _summary(term), own, is_list=True),
        Section(
            "hamiltonian.constraints",
            _summary(bounded),
            _keys_of(bounded, skip=NOT_KEYS) + [key._replace(meaning="") for key in where],
            is_list=True,
        ),
        _table("hamiltonian.disorder", disordered),
    ]


def _family(family: type[Family]) -> Choice:
    """A key that its own docstring leaves out means what it does for a family like it."""
    describing = RBMFamily, ResNetFamily, SlaterFamily, CouplingFlowFamily
    alike = [each for each in describing if each.spaces[0] == family.spaces[0]]
    alike = alike[::-1] if "phase" in inspect.signature(family).parameters else alike
    keys = _keys_of(family, *family.__bases__, *alike, skip=["factors"])
    return Choice(family.kind, _summary(family), keys)


def _families(*spaces: str) -> list[Choice]:
    families = sorted(FAMILIES, key=lambda family: family.kind)
    return [_family(each) for each in families if each.spaces[0] in spaces]


def _wavefunctions() -> list[Section]:
    factors = (
        "further models that multiply this one, each a name or a table of its keys. Pair states "
        'and determinants have ["jastrow"] by default.'
    )
    shared = [
        Key("factors", Factors, None, factors),
        *_like(ground_state, sign_rule=SignRuleChoice, chunk_size=Count, start_from=str),
    ]
    moving = [
        Choice(
            "correlator",
            "The start times a correlator state. It is the default.",
            [Key("parameters", Count | list[Count], None, "the sizes that it may grow through.")],
        ),
        Choice("start", "The model of the run that is the start, from its parameters.", []),
    ]
    meaning = (
        "The wavefunction. With no keys but `chunk_size`, `sign_rule` or `start_from`, the run "
        'chooses one. With other keys and no `kind` it is an RBM. kind = "module:Class" names a '
        "class of your own, which gets the table's other keys. Bosons have no pair states."
    )
    of_fermions = "The RBMs and the deep networks of spins work too, mainly as factors."
    of_flows = "A flow is a program that draws x, so it needs no Markov chain."
    table = functools.partial(Section, "ansatz", is_open=True)
    return [
        table(meaning, shared, _families("spins", "bosons"), part="spins and bosons"),
        table(of_fermions, choices=_families("fermions", "mixtures"), part="fermions"),
        table(of_flows, choices=_families("coordinates"), part="real coordinates"),
        table("Any other kind is first fitted to the start.", choices=moving, part="an evolution"),
    ]


def _training() -> list[Section]:
    samplers = [Choice(name, _summary(x), _keys_of(x)) for name, x in SAMPLERS.items()]
    optimizers = [
        Choice(name, _summary(x), _keys_of(x, SPRING, SR, Gradient))
        for name, x in OPTIMIZERS.items()
    ]
    plain = f"{_summary(Gradient)} Other names of Optax's serve too, such as sgd."
    optimizers.append(Choice("adam", plain, _keys_of(Gradient, skip=["optax"])))
    horizon = "the steps that the stages and schedules span. Any beyond keep the final rate."
    length = [*_like(ground_state, steps=Index), Key("horizon", Index, None, horizon)]
    changes = [
        Key(name, dict[str, Any], None, f"the keys of [{name}] that change.")
        for name in ("ansatz", "symmetry", "sampler", "optimizer")
    ]
    return [
        _table("symmetry", Symmetry),
        Section("sampler", 'How samples are drawn; by default "metropolis".', [], samplers),
        Section("optimizer", 'How parameters move; by default "spring".', length, optimizers),
        Section(
            "stages",
            "Parts of the run. Each keeps the parameters and the chains of the one before.",
            [Key("steps", Index, REQUIRED, "with 0, the stage only projects."), *changes],
            is_list=True,
        ),
        _table("excited", Excited),
        _table("early_stopping", EarlyStopping),
    ]


def _observables(**others: Any) -> list[Key]:
    named = dict.fromkeys(["operators", "terms", "orders", "functions"], dict[str, Any])
    lists = {"groups": list[str], "derivatives": list[str], "region": list[Index]}
    return _like(measure, **lists, **named, **others)


def _evolution() -> list[Section]:
    observables = _observables(fidelity_with=str)
    start, operator = _like(evolve, start=Any, operator=Any)
    return [
        Section("evolution", _summary(Integration), [start, operator, *_keys_of(Integration)]),
        Section("evolution.measure", _summary(Measuring), observables + _keys_of(Measuring)),
    ]


def _sweep() -> list[Section]:
    meaning = (
        'Any key of the config, such as "hamiltonian.h", with a list of values or a range. Every '
        "combination is run."
    )
    options = [
        Key("points", Points, None, "chosen combinations, which are crossed with the other keys."),
        Key("workers", Count, None, "the runs at a time. By default one for each GPU, or core."),
        Key("warm_start", str, None, "a swept key, along which each run starts from the last."),
        Key("both_ways", bool, False, "scans that key backwards too, and keeps the lower run."),
    ]
    counts = {"samples": Count, "precision": Positive | dict[str, Positive], "max_samples": Count}
    measured = _observables(susceptibilities=list[str], **counts)
    return [
        Section("sweep", meaning, options, is_open=True),
        _table("sweep.KEY", Range),
        Section("sweep.measure", "What is measured on each run, once it has finished.", measured),
        _table("sweep.search", Search),
        _table("sweep.slurm", Slurm),
    ]


def sections() -> list[Section]:
    """In the order of a config."""
    top = _like(ground_state, seed=Index, effort=Effort, lanczos=LanczosSteps, gfmc=Projecting)
    return [
        Section("", "These stand before the first table.", top),
        _lattice(),
        *_hamiltonians(),
        *_terms(),
        *_wavefunctions(),
        *_training(),
        *_evolution(),
        *_sweep(),
    ]
