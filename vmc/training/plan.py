"""A whole run: its model, its stages, and the sector that each stage projects on."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from ansatz.core.wrappers import InSector, SignRule, own_rule, unwrap
from ansatz.derivatives.coordinates import Coordinates
from vmc.engine.own_signs import is_better_without
from vmc.engine.prepared_stage import Leg, plan_leg, traced_psi
from vmc.engine.stages import Stage, scaled_to
from vmc.exact.diagonalization import ExactState, diagonalize, is_quick
from vmc.exact.sector_choice import sectors_holding
from vmc.operators.hamiltonian import AnyHamiltonian, Hamiltonian
from vmc.operators.signs import SignRuleChoice, Signs, choose_signs, holds_rule
from vmc.optimizers.settings import as_settings, for_excited_state, near_classical_state
from vmc.presets import defaults
from vmc.storage.checkpoint import Checkpoint
from vmc.support import activity
from vmc.support.errors import InputError
from vmc.support.tables import Table, section
from vmc.symmetry.groups import Sector
from vmc.symmetry.projecting import Projector
from vmc.symmetry.quantum_numbers import Symmetries, Symmetry
from vmc.training.early_stopping import EarlyStopping
from vmc.training.excited import Excited, LowerStates
from vmc.training.sz_survey import SzSurvey

SEARCH_SHARE = 0.4


class Job:
    """A run that has passed every check and has compiled nothing yet.

    Build it inside `full_precision`.

    model: one of the user's, or the table of a built-in one. `model_table` has its defaults too.
    settings: for the one stage of a run that has no `stages`, and for what those leave out.
    steps: the total, over which the stages are stretched.
    extra_steps: beyond those, at the last stage's final rate.
    takes_total_sz: False for a config whose model has no such key to store a sector in.
    """

    extra_steps = 0
    takes_total_sz = True
    sz_survey: SzSurvey | None = None

    def __init__(
        self,
        hamiltonian: AnyHamiltonian,
        model: Any,
        params: PyTree | Checkpoint | None,
        sign_rule: SignRuleChoice,
        settings: Stage,
        stages: Sequence[Stage],
        steps: int | None,
        seed: int,
        chunk_size: int | None,
        excited: Excited | None = None,
        early_stopping: EarlyStopping | None = None,
    ) -> None:
        self.requested_sz = getattr(hamiltonian, "requested_sz", "any")
        if self.requested_sz == "lowest" and hamiltonian.has_sz_sectors:  # type: ignore[union-attr]
            # Any sector serves to check the input, until a survey has found the lowest.
            hamiltonian = hamiltonian.in_sector(hamiltonian.smallest_sz)  # type: ignore[union-attr]
        self._was_in_sector = isinstance(model, InSector)
        if isinstance(model, InSector):
            model = model.source
        self.hamiltonian, self.params, self.seed = hamiltonian, params, seed
        self.chunk_size, self.notes = chunk_size, list[str]()
        self._exact: dict[str, ExactState | None] = {}
        self.early_stopping, self.lower = early_stopping, None
        if isinstance(hamiltonian, Hamiltonian):
            self.lower = LowerStates(excited, hamiltonian, seed) if excited else None
        elif excited or (early_stopping and early_stopping.v_score):
            raise InputError("Excited states and the V-score are for spins. Leave them out.")
        with section({}, "ansatz"):
            model, self.signs, angles = self._with_signs(model, sign_rule)
        if excited:  # Only the ground state is free of signs.
            self.signs = self.signs._replace(positive=False, excited=True)
        self.stages = self._filled(model, settings, stages)
        with section({}, "symmetry"):
            self._symmetries = Symmetries(hamiltonian, map(_symmetry, self.stages))
            named = [self._symmetries.sector(_symmetry(stage)) for stage in self.stages]
        if not stages:
            length = defaults.steps(hamiltonian, len(self._symmetries.group))
            self.stages = [dataclasses.replace(self.stages[0], steps=length)]
        self._projector = Projector(self._symmetries.group, hamiltonian.space, angles)  # type: ignore[arg-type]
        self.positive = self.signs.positive and all(map(self._projector.holds_rule, named))
        self.model, self.model_table = self._network(model)
        if isinstance(params, Checkpoint):
            self.params = params.variables_for(traced_psi(hamiltonian, self.model, None, None))
        self._check_reach(named)
        self.stages = scaled_to(steps, self.stages)
        if self._starts_blind():
            self.stages = self._with_search_first()
        self._resolve_stages()

    def _with_signs(
        self, model: Any, choice: SignRuleChoice
    ) -> tuple[Any, Signs, tuple[float, ...] | None]:
        """The model, its signs, and the angles of the rule that is still to be put around it."""
        hamiltonian = self.hamiltonian
        if holds_rule(hamiltonian, model, choice):
            signs = choose_signs(hamiltonian, list(own_rule(model) or ()))
            if isinstance(model, SignRule) and own_rule(model.model) is None:
                return model.model, signs, signs.angles
            return model, signs, None
        signs = choose_signs(hamiltonian, choice)
        is_given = not (isinstance(model, Mapping) or isinstance(self.params, Checkpoint))
        if (
            is_given
            and choice == "auto"
            and signs.angles
            and isinstance(hamiltonian, Hamiltonian)
            and is_better_without(signs.angles, hamiltonian, model, self.params, self.chunk_size)
        ):
            return model, choose_signs(hamiltonian, "none"), None
        return model, signs, signs.angles

    def _filled(self, model: Any, settings: Stage, stages: Sequence[Stage]) -> list[Stage]:
        symmetry = settings.symmetry
        if symmetry is None:
            plain_rbm = isinstance(model, Mapping) and defaults.is_rbm(self.hamiltonian, model)
            chosen = plain_rbm and not stages and self.params is None
            symmetry = defaults.symmetry(self.hamiltonian, self.signs) if chosen else Symmetry()
        whole = dataclasses.replace(settings, symmetry=symmetry)
        given = ({k: v for k, v in vars(stage).items() if v is not None} for stage in stages)
        filled = [dataclasses.replace(whole, **own) for own in given] or [whole]
        if not self.lower:
            return filled
        return [dataclasses.replace(s, optimizer=for_excited_state(s.optimizer)) for s in filled]

    def _network(self, model: Any) -> tuple[Any, Table]:
        if not isinstance(model, Mapping):
            return model, {}
        signs, images = self.signs._replace(positive=self.positive), len(self._symmetries.group)
        with section({"ansatz": dict(model)}, "ansatz") as table:
            return defaults.build(self.hamiltonian, signs, images, table)

    def _check_reach(self, named: list[Sector]) -> None:
        if len(self._symmetries.group) > 1 and unwrap(self.model).projection:
            raise InputError("The model is projected already. Leave symmetry out.")
        reaches = functools.partial(self._projector.reaches, self.model)
        for stage, sector in zip(self.stages, named, strict=True):
            if not reaches(sector):
                reason = "holds nothing of this model, whose own symmetry puts it in another"
                raise self._symmetries.refusal(_symmetry(stage), reason, reaches)

    def candidates(self, index: int) -> list[Sector]:
        """The sectors open to a stage."""
        sectors = self._symmetries.refinements(_symmetry(self.stages[index]))
        reached = [sector for sector in sectors if self._projector.reaches(self.model, sector)]
        return reached or [self._symmetries.sector(_symmetry(self.stages[index]))]

    def certain_sector(self, index: int) -> Sector | None:
        """The one that holds the lowest state, by Perron–Frobenius or a quick diagonalisation."""
        symmetry, sectors = _symmetry(self.stages[index]), self.candidates(index)
        if len(self._symmetries.refinements(symmetry)) == 1:
            return sectors[0]
        if self.positive and (holding := list(filter(self._projector.holds_rule, sectors))):
            return holding[0]
        if not (exact := self.exact_state(index)):
            return None
        holding = sectors_holding(exact, sectors, self.hamiltonian.space)  # type: ignore[arg-type]
        if not self.lower:
            return next(iter(holding), None)
        # If a lower state mixes the sectors of a degenerate level, its partner does too.
        free = (sector for sector in holding if self.lower.leaves_free(exact, sector))
        return next(free, self.sector(symmetry))

    def exact_state(self, index: int) -> ExactState | None:
        """The lowest with the quantum numbers that a stage names, if that takes only seconds."""
        named = _symmetry(self.stages[index]).named
        if str(named) not in self._exact and is_quick(self.hamiltonian):
            activity.doing("diagonalising")
            lowest = functools.partial(diagonalize, self.hamiltonian)  # type: ignore[arg-type]
            self._exact[str(named)] = (self.lower.exact_state if self.lower else lowest)(named)
        return self._exact.get(str(named))

    def _starts_blind(self) -> bool:
        """Whether the first stage would have to choose its sector by an untrained state."""
        if self.params is not None or self.positive or self.lower or is_quick(self.hamiltonian):
            return False
        return len(self.candidates(0)) > 1

    def _with_search_first(self) -> list[Stage]:
        first, *others = self.stages
        steps = round(SEARCH_SHARE * first.steps)
        search = dataclasses.replace(first, steps=steps, symmetry=_symmetry(first).named)
        return [search, dataclasses.replace(first, steps=first.steps - steps), *others]

    def _resolve_stages(self) -> None:
        """Check each stage on its largest sector, and fill in its defaults."""
        for index, stage in enumerate(self.stages):
            leg = self.leg(index, max(self.candidates(index), key=lambda s: len(s.members)))
            self.chunk_size, optimizer = leg.psi.model_rows, leg.optimizer
            if self.starts_from_product and not as_settings(stage.optimizer).learning_rate:
                optimizer = near_classical_state(optimizer, self.hamiltonian)  # type: ignore[arg-type]
            self.stages[index] = dataclasses.replace(
                stage, sampler=leg.sampling.settings, optimizer=optimizer
            )
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(leg.psi.params))
        own_potential = getattr(self.hamiltonian, "fingerprint", "")
        self.fingerprint = leg.psi.model.fingerprint + own_potential
        self._is_real = leg.plan.coordinates is Coordinates.REAL

    @property
    def named_symmetry(self) -> Symmetry:
        """The quantum numbers that the user wants the final state to have."""
        return _symmetry(self.stages[-1]).named

    @property
    def seeks_ground_state(self) -> bool:
        return not (self.lower or self.named_symmetry.asked)

    @property
    def may_choose_sz(self) -> bool:
        """Whether to train in the lowest Sᶻ sector. For "any", only what the user left open may."""
        if self.requested_sz != "any":
            return self.requested_sz == "lowest"
        moves = [getattr(stage.sampler, "moves", "auto") for stage in self.stages]
        flips = any("flip" in ([each] if isinstance(each, str) else each) for each in moves)
        spans_sectors = flips or self.lower or self.named_symmetry.spin_inversion != "none"
        is_ours = bool(self.model_table) or self._was_in_sector
        return self.takes_total_sz and is_ours and not spans_sectors

    @property
    def unsearched_symmetries(self) -> list[str]:
        """Those in whose sectors an excited state's level could have been missed."""
        if not self.lower or is_quick(self.hamiltonian):
            return []
        keys = [key for key, value in vars(_symmetry(self.stages[-1])).items() if value == "none"]
        groups = {
            key: Symmetries(self.hamiltonian, [Symmetry.open_in([key])]).group for key in keys
        }
        if _symmetry(self.stages[-1]).momentum != "none":
            groups.pop("point_group", None)  # Few momenta keep any of it.
        return [key for key, group in groups.items() if len(group) > 1]

    def as_given(self, model: Any) -> Any:
        """A trained model as a function on the space that the user's Hamiltonian has."""
        total_sz = self.hamiltonian.space.total_sz
        if self.sz_survey and self.sz_survey.narrowed and total_sz is not None:
            return InSector(model, total_sz)
        return model

    @property
    def starts_from_product(self) -> bool:
        return self.params is None and self.model_table.get("start") == "product"

    @property
    def ends(self) -> list[int]:
        """The step at which each stage ends."""
        *earlier, last = itertools.accumulate(stage.steps for stage in self.stages)
        return [*earlier, last + self.extra_steps]

    def sector(self, symmetry: Symmetry) -> Sector:
        return self._symmetries.sector(symmetry)

    def leg(self, index: int, sector: Sector) -> Leg:
        model, stage = self._projector.project(self.model, sector), self.stages[index]
        start, end = [0, *self.ends][index : index + 2]
        return plan_leg(self.hamiltonian, model, self.params, stage, start, end, self.chunk_size)

    def warnings(self) -> Iterator[str]:
        yield from self.notes
        if self.sz_survey:
            yield from self.sz_survey.warnings(self.hamiltonian.space)  # type: ignore[arg-type]
        if keys := self.unsearched_symmetries:
            yield (
                f"The sectors of {' and '.join(keys)} were not searched one by one, so a lower "
                'level may have been passed over. Set them to "auto" under [symmetry], which gives '
                "each sector a short trial, or name the one you mean."
            )
        if self.model_table.get("bias") is False and not getattr(self.hamiltonian, "is_even", True):
            yield (
                "The model has no biases, so it cannot tell up from down, and this Hamiltonian "
                "can. The energy may stay well above the ground state's. Set ansatz.bias = true."
            )
        if self.positive:
            return
        if self._is_real:
            yield (
                "The model is real, so its amplitudes have only the signs of the sign rule, and "
                "those do not fit every term of this Hamiltonian. The energy may stay well above "
                "the ground state's. Use complex parameters, or another sign rule."
            )
        if defaults.fixes_momentum(self.hamiltonian, self.model) and (
            _symmetry(self.stages[-1]).momentum == "none"
        ):
            yield (
                "The network is invariant under translations, which limits the state's momentum, "
                "and a frustrated ground state may have another. Set symmetry.momentum to 'auto', "
                "or to the one you mean."
            )


def _symmetry(stage: Stage) -> Symmetry:
    assert stage.symmetry
    return stage.symmetry
