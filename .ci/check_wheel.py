"""Check a repaired wheel, which must be installed, against the sdist that it was built from."""

import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import ThreadpoolController, threadpool_limits

import softlogit

wheel, sdist = map(Path, sys.argv[1:])
assert "manylinux" in wheel.name, wheel.name
assert wheel.stat().st_size < 5e6, wheel.stat().st_size

with tarfile.open(sdist) as archive:
    sources = [name.partition("/src/")[2] for name in archive.getnames()]
suffix = sysconfig.get_config_var("EXT_SUFFIX")
modules = {name.removesuffix(".pyx") + suffix for name in sources if name.endswith(".pyx")}
expected = modules | {name for name in sources if name.endswith((".py", ".pyi", "py.typed"))}
with zipfile.ZipFile(wheel) as archive:
    files = {name for name in archive.namelist() if not name.endswith("/")}
(library,) = {name for name in files - expected if ".dist-info/" not in name}
assert library.startswith("softlogit.libs/libgomp"), library
assert expected <= files, expected - files

site = Path(softlogit.__file__).parents[1]
for module in modules:
    assert module.replace(suffix, ".pyi") in files, f"{module} has no stub"
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", site / module]
    symbols = subprocess.check_output(command, text=True).split()
    assert symbols == ["PyInit_" + Path(module).name.removesuffix(suffix)], symbols

# scikit-learn bundles its own libgomp. Both must work alternately, and threadpoolctl must be able
# to limit the thread count of softlogit's copy.
X, y = load_digits(return_X_y=True)
for _ in range(2):
    assert HistGradientBoostingClassifier(max_iter=5).fit(X, y).score(X, y) > 0.9
    assert softlogit.LogisticRegression(n_threads=2).fit(X, y).result_.status == "converged"
pools = ThreadpoolController().select(user_api="openmp").info()
directories = {Path(pool["filepath"]).parent.name for pool in pools}
assert directories == {"softlogit.libs", "scikit_learn.libs"}, directories
with threadpool_limits(1):
    assert softlogit.build_info()["n_threads"] == 1
print(f"{wheel.name}: {len(files)} files, {wheel.stat().st_size / 1e6:.1f} MB")
