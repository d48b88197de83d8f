"""What a local worker has before it imports the user's script, which may start JAX."""

import os
import sys

from commands import ended, started

SCRIPT = """
import os, sys
from vmc.support.signals import StopRequest
from vmc.sweeps.local import Local
from vmc.sweeps.worker import Machine

def show(who):
    print(who, os.environ["CUDA_VISIBLE_DEVICES"], len(os.sched_getaffinity(0)), file=sys.stderr)

if __name__ == "__main__":
    local = Local(2, Machine(cores=2, memory=10**11, gpus=2, card_share=0.75), 2, StopRequest())
    for slot in range(2):
        worker = local._started(slot)
        worker.line.close()
        worker.process.join()
    show("sweep")
else:
    show("worker")
"""


def test_a_worker_is_born_with_its_card_and_its_cores(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    process = started(tmp_path / "script.py", program=[sys.executable], CUDA_VISIBLE_DEVICES="4,7")
    cores = len(os.sched_getaffinity(0))
    expected = [f"worker 4 {(cores + 1) // 2}", f"worker 7 {cores // 2 or 1}", f"sweep 4,7 {cores}"]
    assert ended(process)[1].splitlines() == expected


def test_the_sweeps_own_process_does_not_import_jax():
    code = "import sys, vmc.sweeps.driver; print('jax' in sys.modules)"
    process = started("-c", code, program=[sys.executable])
    assert process.communicate()[0].strip() == "False"
