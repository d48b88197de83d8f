"""From the traced program of one configuration to the kernel's instructions.

Equations that are the same for every configuration are left to JAX, and give the kernel its weights
and constants. Of the others, the kernel takes all that it knows. JAX takes those that come before,
such as on integers, and all that follows from one that the kernel does not know.

Each number gets a label. If x has the labels [4, 5, 6], then roll(x, 1) has [6, 4, 5] and needs no
instruction. Their product gets [7, 8, 9], and one instruction that lists all three arrays.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal, Var

from ansatz.numerics.any_network import layouts
from ansatz.numerics.any_network.formulas import FORMULAS, operand_count
from ansatz.numerics.any_network.instructions import Elementwise, Instruction
from ansatz.numerics.any_network.kernel import Tile, tiles
from ansatz.numerics.any_network.real_program import INDEXING, MOVES, PRODUCTS, aval_of
from samplers.programs.tracing import Program, evaluate

REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
TRUTH = np.dtype(bool)
SYNONYMS = {"add_any": "add", "and": "min", "or": "max"}
BOUNDS: dict[str, Callable[..., Any]] = {"add": sum, "sub": sum, "mul": math.prod, "neg": max}
# Every type of integer holds this.
LARGEST_COUNT = 127
# A larger network has layers that XLA runs well, and instructions that outgrow the caches.
MOST_LABELS = 2**22


class TooLargeError(Exception):
    pass


class Translation:
    """The row is the last argument of the program.

    shared: the equations that JAX runs once. before, within, after: those of each row.
    constants, inputs: the labels of what the kernel is given. labels: those and all it works out.
    weights: the right factors of products, each with the function that puts it in tiles.
    """

    def __init__(self, program: Program, dtype: np.dtype) -> None:
        self.program, self.dtype = program, dtype
        self.shared, self.before, self.within, self.after = (list[JaxprEqn]() for _ in range(4))
        self.operations = list[Elementwise | Instruction]()
        self.constants: list[tuple[Any, np.ndarray]] = []
        self.inputs: dict[Var, np.ndarray] = {}
        self.labels: dict[Var, np.ndarray] = {}
        self.weights: list[tuple[Any, Callable[[Any], Any]]] = []
        self.label_count = self._weight_count = 1  # The first of each is the zero that pads.
        self._makers = {var: each for each in program.jaxpr.eqns for var in each.outvars}
        self._of_row, self._late = {program.jaxpr.invars[-1]}, set[Var]()
        self._worked_out, self._bounds = set[Var](), dict[Var, float]()

        for equation in program.jaxpr.eqns:
            variables = {var for var in equation.invars if isinstance(var, Var)}
            if not variables & self._of_row:
                self.shared.append(equation)
                continue
            self._of_row.update(equation.outvars)
            # Truths alone are no start: they may belong to arithmetic on integers.
            is_real = getattr(equation.outvars[0].aval, "dtype", None) == dtype
            is_reached = (is_real or variables & self._worked_out) and not variables & self._late
            if is_reached and (results := self._translated(equation)):
                self.labels.update(zip(equation.outvars, results, strict=True))
                self._worked_out.update(equation.outvars)
                self.within.append(equation)
            elif variables & (self._late | self._worked_out):
                self.after.append(equation)
                self._late.update(equation.outvars)
            else:
                self.before.append(equation)

    @property
    def outputs(self) -> list[Var]:
        """What JAX needs from the kernel."""
        needed = [*(var for each in self.after for var in each.invars), *self.program.jaxpr.outvars]
        return list(
            dict.fromkeys(x for x in needed if isinstance(x, Var) and x in self._worked_out)
        )

    def _translated(self, equation: JaxprEqn) -> list[np.ndarray] | None:
        """The labels of its results, or None if the kernel cannot run it."""
        name, params = equation.primitive.name, equation.params
        name = SYNONYMS.get(name, name)
        operands, indices = list(equation.invars), list[Any]()
        if name in INDEXING:
            operands, indices = operands[:1], operands[1:]
        elif name == "scatter-add":
            indices = [operands.pop(1)]
        avals = [aval_of(var) for var in (*operands, *equation.outvars)]
        dtypes = [getattr(aval, "dtype", None) for aval in avals]
        is_held = all(dtype in (self.dtype, TRUTH) for dtype in dtypes) or self._is_counting(
            equation
        )
        if not (is_held and all(aval.size for aval in avals)):
            return None
        indices = [None if self._is_of_row(var) else self._value_of(var) for var in indices]
        if any(index is None for index in indices):
            return None
        is_real, shape = all(dtype == self.dtype for dtype in dtypes), avals[-1].shape
        keeps_values = name == "convert_element_type" and (dtypes[0] == TRUTH or dtypes[1] != TRUTH)
        if name in MOVES | INDEXING or keeps_values:
            results = layouts.moved(equation, [*map(self._labels_of, operands), *indices])
            return results if all(labels.min() >= 0 for labels in results) else None
        if name == "scatter-add" and is_real:
            start, updates = map(self._labels_of, operands)
            terms = np.concatenate([start[None], layouts.scattered(equation, indices[0], updates)])
            return [self._reduced("add", terms, (0,))]
        if name in PRODUCTS and is_real and params.get("batch_group_count", 1) == 1:
            return [self._product(equation)]
        if name in REDUCTIONS and is_real:
            return [self._reduced(REDUCTIONS[name], self._labels_of(operands[0]), params["axes"])]
        if name == "integer_pow" and params["y"]:
            return [self._power(self._labels_of(operands[0]), params["y"])]
        if name in FORMULAS and len(operands) == operand_count(name):
            arrays = [np.broadcast_to(self._labels_of(var), shape) for var in operands]
            return [self._elementwise(name, *arrays)]
        return None

    def _is_counting(self, equation: JaxprEqn) -> bool:
        """Whether it is arithmetic on truths, as in 1 − 2·(x < 0), whose integers stay small."""
        name, result = equation.primitive.name, equation.outvars[0]
        if name not in (*BOUNDS, "convert_element_type"):
            return False

        def largest(var: Any) -> float:
            if isinstance(var, Literal) and aval_of(var).dtype.kind == "i":
                return np.max(np.abs(var.val))
            if aval_of(var).dtype.kind == "b":
                return 1
            return self._bounds.get(var, math.inf) if isinstance(var, Var) else math.inf

        dtype, bound = aval_of(result).dtype, BOUNDS.get(name, max)(map(largest, equation.invars))
        if bound <= LARGEST_COUNT and dtype.kind == "i":
            self._bounds[result] = bound
        return bound <= LARGEST_COUNT and (dtype.kind == "i" or dtype == self.dtype)

    def _new(self, shape: tuple[int, ...]) -> np.ndarray:
        first, self.label_count = self.label_count, self.label_count + math.prod(shape)
        if self.label_count > MOST_LABELS:
            raise TooLargeError
        return np.arange(first, self.label_count, dtype=np.int32).reshape(shape)

    def _labels_of(self, var: Any) -> np.ndarray:
        if isinstance(var, Var) and var in self.labels:
            return self.labels[var]
        maker = self._makers.get(var) if isinstance(var, Var) else None
        if maker and maker.primitive.name == "broadcast_in_dim" and var not in self._of_row:
            return layouts.moved(maker, [self._labels_of(maker.invars[0])])[0]
        labels = self._new(var.aval.shape)
        if isinstance(var, Var):
            self.labels[var] = labels
        if self._is_of_row(var):
            self.inputs[var] = labels
        else:
            self.constants.append((var, labels))
        return labels

    def _is_of_row(self, var: Any) -> bool:
        return isinstance(var, Var) and var in self._of_row

    def _value_of(self, var: Any) -> np.ndarray | None:
        """If it depends on no argument of the program."""
        if isinstance(var, Literal):
            return np.asarray(var.val)
        if maker := self._makers.get(var):
            operands = [self._value_of(each) for each in maker.invars]
            if any(operand is None for operand in operands):
                return None
            with jax.ensure_compile_time_eval():
                return np.asarray(evaluate(maker, operands)[maker.outvars.index(var)])
        consts = dict(zip(self.program.jaxpr.constvars, self.program.consts, strict=True))
        is_known = var in consts and not isinstance(consts[var], Tracer)
        return np.asarray(consts[var]) if is_known else None

    def _elementwise(self, name: str, *operands: np.ndarray) -> np.ndarray:
        result = self._new(operands[0].shape)
        self.operations.append(Elementwise(name, result.ravel(), [x.ravel() for x in operands]))
        return result

    def _power(self, base: np.ndarray, exponent: int) -> np.ndarray:
        if exponent < 0:
            return self._elementwise("reciprocal", self._power(base, -exponent))
        if exponent == 1:
            return base
        square = self._elementwise("square", self._power(base, exponent // 2))
        return self._elementwise("mul", square, base) if exponent % 2 else square

    def _reduced(self, name: str, labels: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """In pairs, which also keeps the rounding of a long sum small."""
        terms = np.moveaxis(labels, axes, range(len(axes)))
        terms = terms.reshape(-1, *terms.shape[len(axes) :])
        while half := len(terms) // 2:
            paired = self._elementwise(name, terms[:half], terms[half : 2 * half])
            terms = np.concatenate([paired, terms[2 * half :]])
        return np.asarray(terms[0])

    def _product(self, equation: JaxprEqn) -> np.ndarray:
        *arrangements, restored = layouts.as_matrices(equation)
        sides = list(zip(equation.invars, arrangements, strict=True))
        # Weights belong on the right. A convolution's image cannot go there: its windows repeat.
        is_swapped = equation.primitive.name == "dot_general" and not self._is_of_row(sides[0][0])
        (first, arrange_first), (second, arrange) = sides[::-1] if is_swapped else sides
        left, by_weights = arrange_first(self._labels_of(first)), not self._is_of_row(second)
        matrices, rows, terms = left.shape
        columns = aval_of(second).size // (matrices * terms)

        def tiles_needed(tile: Tile) -> tuple[int, int]:
            return math.ceil(rows / tile.rows), math.ceil(columns / tile.columns)

        fitting = [each for each in tiles(self.dtype) if each.by_weights == by_weights]
        tile = min(fitting, key=lambda each: math.prod(tiles_needed(each)))
        down, across = tiles_needed(tile)
        operands = [layouts.in_tiles(left, tile.rows)]
        header = [
            1 + tiles(self.dtype).index(tile),
            matrices,
            down,
            across,
            terms,
            self._weight_count,
        ]
        if by_weights:
            self.weights.append((second, lambda x: layouts.in_tiles(arrange(x), tile.columns)))
            self._weight_count += matrices * across * terms * tile.columns
        else:
            operands.append(layouts.in_tiles(arrange(self._labels_of(second)), tile.columns))
        result = self._new((matrices, down, across, tile.rows, tile.columns))
        labels = np.concatenate([*operands, result], axis=None)
        self.operations.append(Instruction(header, labels, result.ravel()))
        whole = result.swapaxes(2, 3).reshape(matrices, down * tile.rows, -1)[:, :rows, :columns]
        return restored(whole.swapaxes(1, 2) if is_swapped else whole)
