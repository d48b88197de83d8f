"""What each stage of a default run may spend, in the seconds of `costs`."""

from typing import Literal, NamedTuple

from vmc.support.efforts import Level


class Budget(NamedTuple):
    """Of one stage.

    training, measuring: seconds of one core, by `costs`.
    least_total: the fewest samples over all steps, which limits the images of a projection.
    steps, samples: the most of a stage, and of a step.
    shift_share: of the usual diagonal shift. A new factor learns only under a small one.
    growth: whether the model may take a larger cell, or grow in any way.
    """

    training: float
    measuring: float
    least_total: int
    steps: int
    samples: int
    momentum: float = 0.8
    shift_share: float = 1.0
    growth: Literal["none", "cell", "any"] = "none"

    def stretched(self, seconds: float) -> "Budget":
        """For a further stage. From normal effort to high, these powers give the table's values."""
        ratio = seconds / self.training
        return self._replace(
            training=seconds,
            measuring=self.measuring * ratio**0.53,
            least_total=round(self.least_total * ratio**0.78),
            growth="any",
        )


# With compiling, these add up to about 1, 5 and 45 minutes on two cores.
BUDGETS: dict[Level, Budget] = {
    "quick": Budget(training=35, measuring=8, least_total=64_000, steps=250, samples=1024),
    "normal": Budget(
        training=100, measuring=25, least_total=20_000, steps=150, samples=1024, growth="cell"
    ),
    "high": Budget(
        training=1900,
        measuring=120,
        least_total=200_000,
        steps=800,
        samples=2048,
        momentum=0.9,
        shift_share=0.3,
        growth="any",
    ),
}
# With no signs to learn, what is left are soft modes. They need many steps more than many samples.
LONG_BUDGETS: dict[Level, Budget] = {
    "quick": BUDGETS["quick"]._replace(steps=400, samples=256),
    "normal": BUDGETS["normal"]._replace(steps=800, samples=512),
    "high": BUDGETS["high"]._replace(least_total=10**6, steps=2500, shift_share=0.5),
}
NORMAL_SECONDS = BUDGETS["quick"].training + BUDGETS["normal"].training
# Over all steps of a stage. With fewer, noise in the parameters undoes what they could gain.
SAMPLES_PER_PARAMETER = 25
