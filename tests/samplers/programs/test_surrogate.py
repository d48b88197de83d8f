"""Surrogate losses, averaged over every outcome of their sites, against the exact expectation."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import further
from scipy import special, stats

from samplers import plate, sample, surrogate_loss
from samplers.distributions import Bernoulli, Categorical, Normal, Uniform

KEY = jax.random.key(0)
THETA = np.array([0.3, -0.6])


class Dictated(NamedTuple):
    """A coin whose key is its outcome, so that a test can list them all."""

    logits: jax.Array

    def sample(self, bits):
        return bits + (0 * self.logits).astype(bits.dtype)

    def log_prob(self, value):
        return Bernoulli(logits=self.logits).log_prob(value)


def coin(bits, logits, name=None):
    """The draw, and its log-probability."""
    value = sample(bits, Dictated(logits), name=name)
    return value, Dictated(logits).log_prob(value).sum()


# Each program takes a 3×2 table of outcomes, and gives its losses and their log-probability.
def chain(bits, theta):
    a, p = coin(bits[0], theta, "a")
    b, q = coin(bits[1], theta[0] * a - 1, "b")
    c, r = jax.jit(coin)(bits[2], theta**2)
    return [a * theta[1], jnp.sin(b + theta[0]), (c - 3.0) * b], p + q + r


def shared_with_the_batch_size(bits, theta):
    mask, p = coin(bits[0], theta)
    a, q = coin(bits[1], jnp.array([[1.0, 2.0], [-1.0, 0.5]]) @ mask * theta[0])
    b, r = coin(bits[2], theta[::-1])
    return [5.0 + a, (b - b.mean()) ** 2 + b[::-1] * theta], p + q + r


def mapped(bits, theta):
    def example(bits, slope):
        a, p = coin(bits[0], slope)
        b, q = coin(bits[1:], theta * a)
        return (a + b @ theta) ** 2, p + q

    losses, p = jax.vmap(example, (1, 0))(bits, theta)
    return [losses], p.sum()


def scanned(bits, theta):
    def turn(state, row):
        a, p = coin(row, theta[0] * state + theta[1])
        return state + a, (jnp.cos(state * a), p)

    state, (costs, p) = jax.lax.scan(turn, jnp.zeros(2), bits, reverse=True)
    return [state**2, costs.sum(axis=0)], p.sum()


def branching(bits, theta):
    a, p = coin(bits[0, 0], theta[0])

    def heads():
        b, q = coin(bits[1], theta * 2)
        return b * theta, q + jnp.log(0.25)

    def tails():
        b, q = coin(bits[2], theta - 1)
        return 3.0 - b * jnp.ones_like(theta), q + jnp.log(0.25)

    loss, q = jax.lax.cond(a == 1, heads, tails)
    return [loss], p + q + jnp.log(0.5)


@pytest.mark.parametrize(
    ("program", "baseline"),
    [
        (chain, None),
        (chain, [1.0, jnp.array([2.0, -1.0]), 0.5]),
        further(chain, lambda theta: 3 * theta),
        further(chain, "leave_one_out"),
        *((f, "leave_one_out") for f in (shared_with_the_batch_size, mapped, scanned, branching)),
    ],
)
def test_two_derivatives_are_unbiased(program, baseline, x64):
    outcomes = jnp.array(list(itertools.product([0, 1], repeat=6))).reshape(-1, 3, 2)
    surrogate = surrogate_loss(lambda *args: program(*args)[0], baseline=baseline)

    def expectation(theta):
        losses, log_prob = jax.vmap(program, (0, None))(outcomes, theta)
        return jnp.exp(log_prob) @ sum(losses).mean(axis=1)

    probabilities = np.exp(jax.jit(jax.vmap(program, (0, None)))(outcomes, THETA)[1])
    assert probabilities.sum() == pytest.approx(1)

    def estimate(theta):
        return probabilities @ jax.vmap(surrogate, (0, None))(outcomes, theta)

    def derivatives(f):
        return jax.jit(lambda theta: (f(theta), jax.grad(f)(theta), jax.hessian(f)(theta)))(THETA)

    for ours, exact in zip(derivatives(estimate), derivatives(expectation), strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-12)


def site_map(program, **options):
    surrogate = surrogate_loss(lambda *args: program(*args)[0], **options)
    return surrogate.sites(jnp.zeros((3, 2), int), jnp.ones(2))


def test_the_site_to_loss_map():
    a, b, c = site_map(chain, sites=["b"])
    assert (a, b) == (("a", (0, 1, 2), (), False), ("b", (1, 2), (), True))
    assert c.losses == (2,) and "test_surrogate.py" in c.name
    assert [site.shared for site in site_map(shared_with_the_batch_size)] == [(0,), (), (1,)]
    assert not any(site.shared for program in (mapped, scanned) for site in site_map(program))


def convolved(x):
    return jax.lax.conv(x[:, None], jnp.ones((1, 1, 2)), (1,), "SAME")[:, 0]


OPERATIONS = [
    lambda x: x @ jnp.ones((3, 3)),
    lambda x: jnp.ones((3, 3)) @ x,
    lambda x: jnp.einsum("bi,bj->jbi", x, x).sum(axis=0),
    lambda x: x.T + x,
    lambda x: x.T.reshape(1, 3, 3)[0].T,
    lambda x: jnp.cumsum(x, 0),
    lambda x: jnp.cumsum(x, 1),
    lambda x: jnp.roll(x, 1, 0),
    lambda x: jnp.roll(x, 1, 1),
    lambda x: jnp.sort(x, 0),
    lambda x: jnp.stack([x, 2 * x])[1],
    lambda x: jnp.pad(x, ((0, 0), (1, 0))),
    lambda x: x[jnp.array([2, 0, 1])],
    lambda x: x[:, jnp.array([2, 0])],
    lambda x: jnp.take_along_axis(x, x.argmax(axis=1, keepdims=True), 1),
    lambda x: jnp.arange(5.0)[x.astype(int)],
    lambda x: jnp.zeros((3, 3)).at[1].set(x[:, 0]),
    lambda x: jnp.zeros((3, 3)).at[:, 1].set(x[:, 0]),
    lambda x: jax.vmap(lambda row: row.at[row.argmax()].add(row[0]))(x),
    lambda x: jax.nn.softmax(x, axis=0),
    lambda x: jax.nn.softplus(jax.nn.softmax(x)),
    lambda x: jax.lax.map(jnp.sin, x),
    lambda x: jax.lax.scan(lambda total, row: (total + row, total), x[0], x)[1],
    lambda x: jax.lax.while_loop(lambda y: y.sum() < 99, lambda y: 1.01 * y, x),
    lambda x: jax.vmap(lambda r: jax.lax.while_loop(lambda y: y[0] < 9, lambda y: 2 * y, r))(x),
    lambda x: jnp.linalg.solve(jnp.eye(3) + 1, x),
    convolved,
]


@pytest.mark.parametrize("operation", OPERATIONS, ids=range(len(OPERATIONS)))
def test_a_site_is_shared_exactly_when_changing_one_row_changes_another(operation):
    def loss(x):
        return jnp.sin(operation(x)) @ jnp.arange(1.0, 1 + operation(x).shape[1])

    x = np.random.default_rng(0).uniform(1, 4, (3, 3)).astype(np.float32)
    changes = [jax.jit(loss)(x + np.eye(3, dtype=x.dtype)[k, :, None] * 3) for k in range(3)]
    mixes = ((np.array(changes) != jax.jit(loss)(x)) & ~np.eye(3, dtype=bool)).any()
    (site,) = surrogate_loss(lambda key: [loss(sample(key, Normal(x, 1.0)))]).sites(KEY)
    assert site.losses == (0,) and bool(site.shared) == mixes


def gradients(surrogate, theta, count=4000):
    batched = jax.vmap(jax.grad(surrogate, 1), (0, None))
    return np.asarray(jax.jit(batched)(jax.random.split(KEY, count), theta))


def assert_unbiased(estimates, exact, largest_error):
    error = estimates.std(axis=0) / np.sqrt(len(estimates))
    assert (abs(estimates.mean(axis=0) - exact) <= 4 * error + 1e-6).all()
    assert error.max() < largest_error


def test_downstream_weights_and_baselines_each_lower_the_variance():
    def parts(key, theta):
        keys = jax.random.split(key, 6)
        return [2.0 + sample(keys[k], Bernoulli(logits=theta[k]), (8,)) for k in range(6)]

    theta = jnp.linspace(-1, 1, 6)
    estimates = [
        gradients(surrogate_loss(lambda *args: [sum(parts(*args))]), theta),
        gradients(surrogate_loss(parts), theta),
        gradients(surrogate_loss(parts, baseline="leave_one_out"), theta),
    ]
    for estimate in estimates:
        assert_unbiased(estimate, special.expit(theta) * special.expit(-theta), 0.05)
    total, downstream, centred = (estimate.var(axis=0).sum() for estimate in estimates)
    assert total > 20 * downstream and downstream > 20 * centred


@pytest.mark.parametrize("pathwise", [True, further(False)])
def test_a_continuous_site_feeding_a_discrete_one(pathwise):
    def losses(key, theta):
        first, second = jax.random.split(key)
        x = sample(first, Normal(theta[0], theta[1]), (16,), pathwise=pathwise)
        return [x**2, sample(second, Bernoulli(probs=jax.scipy.special.ndtr(x)))]

    def exact(theta):
        return theta @ theta + jax.scipy.special.ndtr(theta[0] / jnp.sqrt(1 + theta[1] ** 2))

    theta, surrogate = jnp.array([0.4, 0.7]), surrogate_loss(losses)
    assert_unbiased(gradients(surrogate, theta), jax.grad(exact)(theta), 0.04)
    curvature = gradients(lambda *args: jax.grad(surrogate, 1)(*args)[1], theta)
    assert_unbiased(curvature, jax.hessian(exact)(theta)[1], 0.3)


def test_a_plate_scales_the_loss_and_not_the_score():
    def losses(key, theta):
        first, second = jax.random.split(key)
        with plate(first, 6, 2, weights=jnp.arange(1, 7)) as p:
            return [p.sum(sample(second, Bernoulli(logits=p.gather(theta))))[None]]

    assert_unbiased(gradients(surrogate_loss(losses), jnp.zeros(6)), 0.25, 0.03)


def test_sites_that_are_not_chosen_get_no_score():
    def losses(key, theta):
        keys = jax.random.split(key)
        return [1.0 + sample(keys[k], Bernoulli(logits=theta[k]), name="ab"[k]) for k in range(2)]

    gradient = jax.grad(surrogate_loss(losses, sites=["b"]), 1)(KEY, jnp.zeros(2))
    assert gradient[0] == 0 != gradient[1]
    with pytest.raises(ValueError, match=r"'c', but the function's sites are \['a', 'b'\]"):
        surrogate_loss(losses, sites=["c"])(KEY, jnp.zeros(2))


def test_numpyro_distributions():
    theirs = pytest.importorskip("numpyro.distributions")

    def losses(key, rate):
        first, second = jax.random.split(key)
        return [
            sample(first, theirs.Poisson(rate), (8,)) ** 2,
            sample(second, theirs.Exponential(rate), (8,)),
        ]

    surrogate = surrogate_loss(losses, baseline="leave_one_out")
    assert [site.scored for site in surrogate.sites(KEY, 2.0)] == [True, False]
    assert_unbiased(gradients(surrogate, 2.0), 1 + 2 * 2 - 1 / 4, 0.1)


def test_one_key_for_two_sites_is_warned_of_but_not_in_two_branches(recwarn):
    def draw(key):
        return sample(key, Bernoulli(logits=0.0))

    surrogate_loss(lambda k: [jax.lax.cond(True, lambda: draw(k), lambda: draw(k))])(KEY)
    assert not recwarn
    with pytest.warns(UserWarning, match="same key"):
        surrogate_loss(lambda k: [draw(k) * draw(k)])(KEY)


def test_with_no_sites_it_warns_and_gives_the_plain_loss():
    with pytest.warns(UserWarning, match="no random sites"):
        value = surrogate_loss(lambda key, x: [x, x**2])(KEY, jnp.array([1.0, 3.0]))
    assert value == 7


@pytest.mark.parametrize(
    "losses", [jnp.ones(3), [], [jnp.ones(3), jnp.ones(2)], {"a": jnp.ones(3)}, [1.0], [1j * THETA]]
)
def test_other_losses_are_refused(losses):
    with pytest.raises(ValueError, match="expected a list of real arrays of one shape"):
        surrogate_loss(lambda key: losses)(KEY)


def test_a_site_in_a_while_loop_is_refused():
    def losses(key):
        return [jax.lax.while_loop(lambda x: x < 1, lambda x: x + sample(key, Uniform()), 0.0)]

    with pytest.raises(ValueError, match=r"inside while, at .*test_surrogate\.py"):
        surrogate_loss(losses)(KEY)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Normal(1.0, 2.0), stats.norm(1, 2)),
        (Uniform(-1.0, 2.0), stats.uniform(-1, 3)),
        (Bernoulli(logits=0.4), stats.bernoulli(special.expit(0.4))),
        (Bernoulli(probs=0.2), stats.bernoulli(0.2)),
        (Categorical(probs=jnp.array([0.25, 0.5, 0.25, 0])), stats.binom(2, 0.5)),
        (Categorical(logits=jnp.zeros(3)), stats.randint(0, 3)),
    ],
)
def test_distributions_match_scipy(ours, theirs, either_precision):
    points = np.array([-2, 0, 0.5, 1, 2, 3], np.float32)
    expected = theirs.logpdf(points) if hasattr(theirs, "pdf") else theirs.logpmf(points)
    np.testing.assert_allclose(ours.log_prob(points), expected, rtol=1e-5)
    values = np.asarray(sample(KEY, ours, (20_000,)))
    assert_unbiased(values[:, None] <= points, theirs.cdf(points), 0.004)


@pytest.mark.parametrize(
    "distribution",
    [Normal(0, -1), Uniform(1, 1), Bernoulli(), Bernoulli(probs=2), Categorical(logits=1)],
)
def test_bad_parameters_are_refused(distribution):
    with pytest.raises(ValueError, match=type(distribution).__name__):
        sample(KEY, distribution)
