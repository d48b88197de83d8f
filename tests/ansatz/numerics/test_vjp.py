"""`vjp` against central differences and NetKet, for every mix of real and complex."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import central_differences, randomised

import ansatz

MIX = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 2)
FUNCTIONS = {
    "same_kind": lambda x: jnp.sin(x @ MIX),
    "real": lambda x: jnp.sin(x @ MIX).real * abs(x[0]),
    "complex": lambda x: jnp.exp(1j * x @ MIX) * x[0].conj(),
}
CASES = list(itertools.product([float, complex], FUNCTIONS, [float, complex]))


def by_differences(fun, primal, cotangent):
    """The definition, leaf by leaf."""

    def paired(primal):
        products = jax.tree.map(lambda v, out: np.sum(v * out), cotangent, fun(primal))
        return sum(jax.tree.leaves(products))

    leaves, structure = jax.tree.flatten(primal)

    def of_leaf(index, leaf):
        def replaced(new):
            return paired(structure.unflatten([*leaves[:index], new, *leaves[index + 1 :]]))

        slopes = central_differences(replaced, leaf)
        if np.iscomplexobj(leaf):
            slopes = slopes.real[: leaf.size] - 1j * slopes.real[leaf.size :]
        return slopes.reshape(leaf.shape)

    return structure.unflatten(itertools.starmap(of_leaf, enumerate(leaves)))


@pytest.mark.parametrize("conjugate", [False, True])
@pytest.mark.parametrize(("x_type", "name", "v_type"), CASES)
def test_every_dtype_case_equals_central_differences(x_type, name, v_type, conjugate, x64):
    x, v = randomised((np.zeros(3, x_type), np.zeros(2, v_type)), 0.7)
    out, pullback = ansatz.vjp(FUNCTIONS[name], x, conjugate=conjugate)
    expected = by_differences(FUNCTIONS[name], x, v)
    expected = expected.conj() if conjugate else expected
    np.testing.assert_allclose(out, FUNCTIONS[name](x))
    np.testing.assert_allclose(pullback(v)[0], expected, atol=1e-7)
    assert pullback(v)[0].dtype == np.result_type(x.dtype, out.dtype, v.dtype)
    real_part = expected if x_type is complex else expected.real
    np.testing.assert_allclose(pullback.real(v)[0], real_part, atol=1e-7)


@pytest.mark.parametrize("conjugate", [False, True])
@pytest.mark.parametrize(
    ("x_type", "name", "v_type"),
    [
        (float, "same_kind", float),
        (float, "same_kind", complex),
        (float, "complex", float),
        (float, "complex", complex),
        (complex, "same_kind", complex),
        (complex, "complex", complex),
    ],
)
def test_netket_agrees_where_the_definitions_do(x_type, name, v_type, conjugate, netket):
    x, v = randomised((np.zeros(3, x_type), np.zeros(2, v_type)), 0.7)
    ours, theirs = (
        vjp(FUNCTIONS[name], jnp.asarray(x), conjugate=conjugate)[1](jnp.asarray(v))[0]
        for vjp in (ansatz.vjp, netket.jax.vjp)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


def random_tree(rng, depth=2):
    if depth == 0 or rng.random() < 0.3:
        return np.zeros(rng.integers(1, 3, rng.integers(3)), rng.choice([float, complex]))
    children = [random_tree(rng, depth - 1) for _ in range(rng.integers(1, 3))]
    return [children, tuple(children), dict(enumerate(children))][rng.integers(3)]


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_of_random_dtypes(seed, x64):
    rng = np.random.default_rng(seed)
    primals = randomised((random_tree(rng), random_tree(rng)), 0.5, seed)
    outputs = random_tree(rng)
    cotangent = jax.tree.map(lambda x: np.zeros(x.shape, rng.choice([float, complex])), outputs)
    cotangent = randomised(cotangent, 1, seed)

    @jax.jit
    def fun(primals):
        total = sum(jnp.sin((k + 1) * x).sum() for k, x in enumerate(jax.tree.leaves(primals)))
        mixed = jnp.exp(0.3j * total) + total.conj() * total

        def output(like):
            return (mixed if np.iscomplexobj(like) else mixed.real) * jnp.ones(like.shape)

        return jax.tree.map(output, outputs)

    result = ansatz.vjp(lambda *primals: fun(primals), *primals)[1](cotangent)
    expected = by_differences(fun, primals, cotangent)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, 1e-6), result, expected)


def test_an_unused_complex_argument_changes_nothing_at_a_real_leaf():
    x, v = jnp.array([0.1, 0.2, 0.3]), jnp.array([1.0, 2j])
    (alone,) = ansatz.vjp(FUNCTIONS["complex"], x)[1](v)
    beside, unused = ansatz.vjp(lambda x, z: FUNCTIONS["complex"](x), x, 1j)[1](v)
    assert abs(alone.imag).max() > 1 and unused == 0
    np.testing.assert_array_equal(beside, alone)


def test_integer_leaves_and_auxiliary_data():
    def fun(tree):
        return {"y": 1j * tree["x"] * tree["n"], "count": tree["n"] + 1}, "note"

    tree = {"x": jnp.ones(2), "n": jnp.array([2, 3])}
    _, pullback, aux = ansatz.vjp(fun, tree, has_aux=True, conjugate=True)
    (result,) = pullback({"y": jnp.ones(2, int), "count": jnp.zeros(2, int)})
    assert aux == "note" and result["x"].tolist() == [-2j, -3j]
    assert (result["n"].dtype, result["n"].shape) == (jax.dtypes.float0, (2,))


def test_the_cotangent_is_cast_to_the_precision_of_the_output(either_precision):
    x = jnp.ones(3, jnp.float32)
    _, pullback = ansatz.vjp(lambda x: 2 * x, x)
    assert pullback(np.ones(3, np.float64))[0].dtype == jnp.float32
    assert pullback(np.ones(3, np.complex128))[0].dtype == jnp.complex64


def test_the_pullback_crosses_jit():
    x, v = jnp.array([0.1, 0.2, 0.3]), jnp.array([1.0, 2j])
    _, pullback = jax.jit(lambda x: ansatz.vjp(FUNCTIONS["complex"], x))(x)
    result = jax.jit(lambda pullback, v: pullback(v))(pullback, v)
    np.testing.assert_allclose(result, ansatz.vjp(FUNCTIONS["complex"], x)[1](v), rtol=1e-5)


def test_real_to_complex_takes_one_forward_pass_and_two_backward_or_one():
    passes = []

    @jax.custom_vjp
    def counted(x):
        return x

    counted.defvjp(
        lambda x: (passes.append("forward") or x, None),
        lambda _, v: (passes.append("backward") or v,),
    )
    _, pullback = ansatz.vjp(lambda x: jnp.exp(1j * counted(x)), jnp.ones(2))
    pullback(jnp.array([1, 1j]))
    assert passes == ["forward", "backward", "backward"]
    pullback.real(jnp.array([1, 1j]))
    assert passes[3:] == ["backward"]


@pytest.mark.parametrize(
    ("cotangent", "message"),
    [
        (np.ones(3), r"structure .*\*.*expected .*'y'"),
        ({"y": np.ones(2)}, r"\(2,\), expected \(3,\)"),
    ],
)
def test_a_wrong_cotangent_is_refused(cotangent, message):
    with pytest.raises(ValueError, match=message):
        ansatz.vjp(lambda x: {"y": x}, jnp.ones(3))[1](cotangent)
