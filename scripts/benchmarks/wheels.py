"""A folder of wheels, which brings the project's packages to a machine with no network."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
# pip matches each of these exactly.
PLATFORMS = [f"--platform=manylinux{tag}_x86_64" for tag in ("1", "2010", "2014")]
PLATFORMS += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 35)]
# The machine has these with its JAX, and they must stay the ones that fit its CUDA.
WITH_JAX = {"jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "scipy"}
# Only packages that Numba or Flax needs are larger.
SMALL_BYTES = 10**7


def prepare(project: Path, folder: Path, python: str, jax: str | None, is_small: bool) -> str:
    """Fill a folder for Linux on x86-64, and say what it holds."""
    with tempfile.TemporaryDirectory() as scratch:
        if subprocess.call([*PIP, "wheel", "--no-deps", "--wheel-dir", scratch, str(project)]):
            sys.exit("pip could not build the project's wheel. It needs a network for that.")
        (own,) = Path(scratch).glob("*.whl")
        download = [*PIP, "download", "--only-binary=:all:", f"--python-version={python}"]
        download += [*PLATFORMS, "--dest", scratch, *([f"jax=={jax}"] if jax else [])]
        has_peers = not subprocess.call([*download, f"{own}[peers]"])
        if not has_peers and subprocess.call([*download, str(own)]):
            sys.exit(f"pip found no wheels for Python {python}. Check --python and --jax.")
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in Path(scratch).glob("*.whl"):
            is_too_large = is_small and wheel.stat().st_size > SMALL_BYTES
            if wheel.name.partition("-")[0] not in WITH_JAX and not is_too_large:
                shutil.copy(wheel, folder)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    peers = "with" if has_peers else "without"
    return f"{folder} holds {len(sizes)} wheels of {sum(sizes) / 1e6:.0f} MB, {peers} the peers."


def install(folder: Path, target: Path, env: dict[str, str]) -> str:
    """Put what this Python lacks into `target`, and say what that was. Nothing else is changed."""
    offline = [*PIP, "install", "--no-index", "--find-links", str(folder.resolve())]
    for wanted in ("psigrad[peers]", "psigrad"):
        # With --target alone, pip would overlook what is installed.
        asking = [*offline, "--dry-run", "--break-system-packages", "--report", "-", wanted]
        answer = subprocess.run(asking, env=env, capture_output=True, text=True)
        if not answer.returncode:
            break
    else:
        return f"The wheels do not suit this machine: {' '.join(answer.stderr.split())}"
    missing = [each["metadata"] for each in json.loads(answer.stdout)["install"]]
    names = [f"{each['name']}=={each['version']}" for each in missing]
    if names and subprocess.call([*offline, "--no-deps", "--target", str(target), *names], env=env):
        return "pip could not install the wheels."
    return f"From the wheels, for {wanted}: {', '.join(names) or 'nothing'}."
