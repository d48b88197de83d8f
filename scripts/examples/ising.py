"""The transverse-field Ising ring on both sides of its transition."""

import vmc

ring = vmc.lattices.chain(12)
for h in (0.5, 1.0, 1.5):
    # The field is a traced value, so the later runs compile nothing.
    result = vmc.ground_state(vmc.models.ising(ring, h=h), steps=300, progress=False)
    print(f"h = {h}\n{result}\n")
