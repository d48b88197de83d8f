"""The frustrated J1-J2 model, with the model, sampler and optimiser spelled out."""

import ansatz
import vmc

result = vmc.ground_state(
    vmc.models.j1j2(vmc.lattices.square([4, 4]), J2=0.5),
    ansatz.RBM(alpha=4, dtype="complex64"),
    sign_rule="marshall",
    sampler=vmc.Metropolis(samples=512),
    optimizer=vmc.SPRING(momentum=0.9, diag_shift=1e-3),
    steps=600,
)
print(result)
