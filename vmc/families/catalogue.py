"""The list of families, and how one is found: by its keys, for a Hamiltonian, or for parameters."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import jax
import numpy as np
from jaxtyping import PyTree

from vmc.families.family import Entrant, Family, Need, Suggestion, errors_in_factor
from vmc.families.fermions.clouds import CloudsFamily
from vmc.families.fermions.family import BCSFamily, OccupationFamily, SlaterFamily
from vmc.families.fermions.pairing import BogoliubovFamily
from vmc.families.flows import (
    CircleFlowFamily,
    CouplingFlowFamily,
    GaussianFamily,
    RingFlowFamily,
    WellsFlowFamily,
)
from vmc.families.local import LocalFamily
from vmc.families.matrix_product import MatrixProductFamily
from vmc.families.networks import (
    AutoregressiveFamily,
    GroupCNNFamily,
    JastrowFamily,
    ResNetFamily,
    TransformerFamily,
)
from vmc.families.own import OwnFamily
from vmc.families.pairs.family import PairFamily, PfaffianFamily
from vmc.families.rbm import RBMFamily, SymmetricRBMFamily
from vmc.operators.on_lattice import on_lattice
from vmc.operators.protocol import AnyHamiltonian
from vmc.operators.signs import choose_signs
from vmc.support.checks import pick, validate
from vmc.support.errors import InputError
from vmc.support.tables import Table, arguments_for, errors_under, overridden, take, with_known_keys

Factors = Annotated[list[Any], 'a list of models, such as ["jastrow", {kind = "rbm", alpha = 1}]']

# The first to suggest itself for a Hamiltonian is its default.
FAMILIES: list[type[Family]] = [
    MatrixProductFamily,
    LocalFamily,
    SymmetricRBMFamily,
    PfaffianFamily,
    PairFamily,
    SlaterFamily,
    BCSFamily,
    BogoliubovFamily,
    RBMFamily,
    JastrowFamily,
    OccupationFamily,
    CloudsFamily,
    ResNetFamily,
    TransformerFamily,
    GroupCNNFamily,
    AutoregressiveFamily,
    RingFlowFamily,
    CircleFlowFamily,
    WellsFlowFamily,
    CouplingFlowFamily,
    GaussianFamily,
]
MOST_LOOKED_AT = 80
# Keys of [ansatz] that the run reads, whatever the kind.
RUN_KEYS = ["sign_rule", "chunk_size", "start_from"]


def families_for(hamiltonian: AnyHamiltonian) -> dict[str, type[Family]]:
    """By their kinds."""
    found = {each.kind: each for each in FAMILIES if hamiltonian.space.kind in each.spaces}
    if not found:
        raise InputError(f"No built-in network fits {hamiltonian.space}. Pass a model of your own.")
    return found


def _suggestions(hamiltonian: AnyHamiltonian) -> Iterator[Suggestion]:
    return filter(None, (each.suggest(hamiltonian) for each in families_for(hamiltonian).values()))


def suggestion_for(hamiltonian: AnyHamiltonian) -> Suggestion:
    return next(_suggestions(hamiltonian))


def entrants_for(hamiltonian: AnyHamiltonian) -> list[Entrant]:
    """The rivals of that suggestion."""
    return [x for each in families_for(hamiltonian).values() for x in each.entrants(hamiltonian)]


def _unnamed_kind(hamiltonian: AnyHamiltonian) -> str:
    """That of keys which name none: the family that suits any H on this space."""
    if not (on_sites := on_lattice(hamiltonian)):
        return suggestion_for(hamiltonian).family.kind
    has_determinants = on_sites.space.is_fermionic and any(on_sites.space.numbers)
    return SlaterFamily.kind if has_determinants else RBMFamily.kind


def family_of(hamiltonian: AnyHamiltonian, model: Any) -> Family:
    """From the keys of [ansatz], or from a model of the user's."""
    if isinstance(model, Mapping):
        keys, known = dict(model), families_for(hamiltonian)
        kind = take(keys, "kind") or _unnamed_kind(hamiltonian)
        if ":" in str(kind):
            raise InputError(f"kind = {kind!r} is for a config. In Python, pass the model itself.")
        family = known[pick("kind =", kind, [*known, OwnFamily.kind])]
        model = family(**arguments_for(family, keys, others=["kind", *RUN_KEYS]))
    elif not isinstance(model, Family):
        return OwnFamily(source=model)
    if model.factors is None:
        return model
    if not on_lattice(hamiltonian):
        raise InputError("factors is not for real coordinates. Remove it.")
    factors = []
    for number, factor in enumerate(validate("factors", model.factors, Factors), 1):
        with errors_in_factor(number):
            own = family_of(hamiltonian, {"kind": factor} if isinstance(factor, str) else factor)
            if own.factors:
                raise InputError("A factor has no factors of its own. List them all together.")
            factors.append(own)
    return dataclasses.replace(model, factors=tuple(factors))


def asked_family(hamiltonian: AnyHamiltonian, model: Any) -> Family | None:
    """That of a caller's `model`. With none, or no keys, the choice is left to the run."""
    if model is None or (isinstance(model, Mapping) and not model):
        return None
    with errors_under("ansatz"):
        if isinstance(model, Mapping) and (strays := [key for key in RUN_KEYS if key in model]):
            raise InputError(f"{strays[0]} is no key of a model. Pass it as an argument.")
        return family_of(hamiltonian, model)


def changed(hamiltonian: AnyHamiltonian, family: Family, changes: Any) -> Family:
    """The model of a stage: the one before with these keys changed, or else a whole new one."""
    if not isinstance(changes, Mapping):
        return family_of(hamiltonian, changes)
    if family.own_model is None:
        return family_of(hamiltonian, overridden(family.keys, dict(changes)))
    factors = with_known_keys(dict(changes), ["factors"])
    return family_of(hamiltonian, dataclasses.replace(family, **factors))


def built(hamiltonian: AnyHamiltonian, keys: Any) -> tuple[Any, Table]:
    """A model with phases of its own, for any state, and its keys in full."""
    family = family_of(hamiltonian, keys).filled(Need(hamiltonian))
    return family.model(hamiltonian), family.table


def family_holding(hamiltonian: AnyHamiltonian, params: PyTree) -> Entrant | None:
    """The default model that has such parameters, so that `params=` alone can go on with it."""
    need, key = Need(hamiltonian, choose_signs(hamiltonian, "auto")), jax.random.key(0)
    config = hamiltonian.space.random_configs(key, 1)
    for entrant in itertools.islice(_reachable(need), MOST_LOOKED_AT):
        with contextlib.suppress(InputError):  # It is too large to have been a default.
            model = entrant.family.filled(need).model(hamiltonian)
            fits = _shapes(jax.eval_shape(model.init, key, config)) == _shapes(params)
            if fits and _has_same_boundaries(model.init(key, config), params):
                return entrant
    return None


def _reachable(need: Need) -> Iterator[Entrant]:
    """Each model that suits H, then those enlarged once, and so on."""
    hamiltonian = need.hamiltonian
    if not on_lattice(hamiltonian):
        return
    first, *others = (each.family.variants(hamiltonian) for each in _suggestions(hamiltonian))
    rivals = [*entrants_for(hamiltonian), *map(Entrant, itertools.chain(*others))]
    waiting = [*map(Entrant, first), *rivals]
    for entrant in waiting:  # The list grows.
        yield entrant
        family = entrant.family
        normal, high = (family.budget(hamiltonian, name) for name in ("normal", "high"))
        with contextlib.suppress(InputError):
            filled = family.filled(need)
            for budget in (normal, high, normal.stretched(normal.training)):
                larger = dataclasses.replace(family, **filled.enlarged(hamiltonian, budget))
                if all(larger != each.family for each in waiting):
                    waiting.append(entrant._replace(family=larger))


def _shapes(variables: PyTree) -> Any:
    return jax.tree.structure(variables), list(map(np.shape, jax.tree.leaves(variables)))


def _has_same_boundaries(fresh: PyTree, params: PyTree) -> bool:
    """Pair states with different twists can have the same shapes."""
    if not (isinstance(fresh, tuple) and "boundary" in fresh[0]):
        return True
    return np.array_equal(*(each[0]["boundary"]["signs"] for each in (fresh, params)))
