import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from samplers import plate
from samplers.programs import subsets

KEY = jax.random.key(0)
VALUES = np.array([3.0, -1.0, 4.0, 1.5, 9.0], np.float32)


def draws(count, *arguments, **options):
    one = jax.vmap(lambda key: plate(key, *arguments, **options))
    return jax.jit(one)(jax.random.split(KEY, count))


def test_the_mean_over_all_subsets_is_the_full_sum_and_so_is_its_gradient(either_precision):
    def estimate(values, indices):
        p = plate(None, 5, indices=indices)
        return p.sum(p.gather(values) ** 2)

    pairs = jnp.array(list(itertools.combinations(range(5), 2)))
    sums, gradients = jax.vmap(jax.value_and_grad(estimate), (None, 0))(VALUES, pairs)
    assert sums.dtype == jnp.float32 and sums.mean() == pytest.approx((VALUES**2).sum())
    np.testing.assert_allclose(gradients.mean(axis=0), 2 * VALUES, rtol=1e-6)
    assert [np.flatnonzero(row).tolist() for row in gradients] == pairs.tolist()


@pytest.mark.parametrize(("size", "count"), [(5, 2), (12, 3)], ids=["shuffled", "redrawn"])
def test_every_ordered_subset_is_equally_likely(size, count):
    indices = np.asarray(draws(60_000, size, count).indices)
    seen, counts = np.unique(indices, axis=0, return_counts=True)
    assert seen.tolist() == list(map(list, itertools.permutations(range(size), count)))
    assert stats.chisquare(counts).pvalue > 1e-4


def test_a_small_draw_from_a_huge_range_holds_no_array_of_that_size():
    program = jax.jit(lambda key: plate(key, 2 * 10**9, 1000).indices).lower(KEY).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**6
    assert len(np.unique(program(KEY))) == 1000 and program(KEY).max() > 1.9e9


def capped_probabilities(weights, count):
    """min(1, c·w), with c found by bisection."""
    low, high = -200.0, 200.0
    for _ in range(100):
        middle = (low + high) / 2
        probabilities = np.minimum(1, np.exp(middle) * weights)
        low, high = (middle, high) if probabilities.sum() < count else (low, middle)
    return probabilities


@pytest.mark.parametrize("seed", range(4))
def test_weighted_draws_follow_their_inclusion_probabilities(seed):
    rng = np.random.default_rng(seed)
    weights, count = np.exp(seed * rng.normal(size=9)), 1 + 2 * seed
    expected = capped_probabilities(weights, count)
    p = draws(20_000, 9, count, weights=weights)
    assert (np.diff(np.sort(p.indices), axis=1) > 0).all()
    np.testing.assert_allclose(p.scale, 1 / expected[p.indices], rtol=1e-4)
    frequencies = np.bincount(p.indices.ravel(), minlength=9) / 20_000
    assert (abs(frequencies - expected) <= 4 * np.sqrt(expected * (1 - expected) / 20_000)).all()
    given = plate(None, 9, indices=p.indices[0], weights=weights)
    np.testing.assert_allclose(given.scale, p.scale[0], rtol=1e-6)


def test_the_weighted_mean_over_every_start_of_the_lottery_is_the_full_sum(x64, monkeypatch):
    monkeypatch.setattr(subsets, "TICKETS", 2**10)  # Few enough to list.
    draw = subsets.lottery.__wrapped__(jnp.array([0.3, 9.0, 0.5, 0.0, 0.6]), 3)
    monkeypatch.setattr(jax.random, "randint", lambda start, *_: start)
    indices = jax.vmap(lambda start: draw.draw(start, 3))(jnp.arange(draw.ends[-1]))
    estimates = (draw.inverse_probabilities * VALUES)[indices].sum(axis=1)
    assert estimates.std() > 1 and estimates.mean() == pytest.approx(VALUES.sum(), rel=1e-12)


def test_weights_of_a_wide_range_never_repeat_an_index():
    weights = np.concatenate([1 / np.arange(1, 200_000) ** 2, [0, 1e30]]).astype(np.float32)
    p = draws(5, len(weights), 20_000, weights=weights)
    assert (np.diff(np.sort(p.indices), axis=1) > 0).all() and (p.indices[:, 0] == 200_000).all()
    np.testing.assert_allclose(p.scale.sum(axis=1), len(weights), rtol=0.01)


@pytest.mark.parametrize("count", [None, 5])
@pytest.mark.parametrize("weights", [None, np.arange(5)])
def test_no_subsample_means_everything_exactly(count, weights):
    p = plate(KEY, 5, count, weights=weights)
    assert p.indices.tolist() == [0, 1, 2, 3, 4] and p.sum(VALUES) == VALUES.sum()


def test_nested_plates_gather_their_own_axes_and_multiply_their_scales():
    table = np.arange(3 * 4 * 2.0).reshape(3, 4, 2)
    tree = {"both": table, "columns": table[0], "rows": table[:, :1], "neither": table[0, 0]}

    def estimate(i, j):
        with plate(None, 3, indices=i, axis=-2) as a, plate(None, 4, indices=j, axis=-1) as b:
            part = b.gather(a.gather(tree, event_ndim=1), event_ndim=1)
            assert [x.shape for x in part.values()] == [(2, 3, 2), (3, 2), (2,), (2, 1, 2)]
            return b.sum(a.sum(part["both"] * part["rows"], 1), 1)

    pairs = itertools.product(
        itertools.combinations(range(3), 2), itertools.combinations(range(4), 3)
    )
    mean = jax.vmap(estimate)(*map(jnp.array, zip(*pairs, strict=True))).mean(axis=0)
    np.testing.assert_allclose(mean, (table * table[:, :1]).sum(axis=(0, 1)), rtol=1e-6)


@pytest.mark.parametrize("stray", [5, -1])
def test_a_traced_index_out_of_range_gives_nan(stray):
    @jax.jit
    def use(indices):
        p = plate(None, 5, indices=indices)
        return p.gather(VALUES), p.sum(jnp.asarray(VALUES)[p.indices])

    rows, total = use(jnp.array([1, stray]))
    assert rows[0] == -1 and np.isnan(rows[1]) and np.isnan(total)


def test_traced_weights_get_no_gradient_and_bad_ones_give_nan():
    total = jax.jit(lambda w: plate(KEY, 5, 2, weights=w).sum(jnp.ones(2)))
    assert not jax.grad(total)(abs(VALUES)).any() and np.isnan(total(VALUES))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda p: p(0), "size=0"),
        (lambda p: p(5, 0), "subsample_size=0"),
        (lambda p: p(5, 6), "subsample_size=6 .* from 1 to 5"),
        (lambda p: p(5, 2.0), "subsample_size=2.0"),
        (lambda p: p(5, indices=[1, 5]), "index 5 is out of range"),
        (lambda p: p(5, indices=[-1]), "index -1"),
        (lambda p: p(5, 3, indices=[1, 2]), "2 indices, but subsample_size=3"),
        (lambda p: p(5, indices=[0.0]), "integer"),
        (lambda p: p(5, 2, weights=VALUES), "none negative"),
        (lambda p: p(5, 2, weights=[1, 2]), "each of the 5"),
        (lambda p: p(4, 2).gather(VALUES), r"\(5,\), expected length 4"),
        (lambda p: p(5, 2).sum(VALUES), r"\(5,\), expected length 2"),
    ],
)
def test_bad_input_is_refused_by_name(use, message):
    with pytest.raises(ValueError, match=f"Plate 'terms'.*{message}"):
        use(lambda *arguments, **options: plate(KEY, *arguments, name="terms", **options))


def test_two_plates_on_one_axis_are_refused():
    first, second = plate(KEY, 5, 2, name="a"), plate(KEY, 4, 2, name="b")
    with first, pytest.raises(ValueError, match=r"'a' and 'b' .* one axis"), second:
        pass
    with second:  # The failure left no plate open.
        pass
