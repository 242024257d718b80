"""Time adelie's group lasso path: python path_adelie.py DIRECTORY N_THREADS

paths.py describes the files in DIRECTORY.
"""

import os
import sys
import time

import adelie
import numpy as np
from scipy.io import mmread

os.chdir(sys.argv[1])
n_threads = int(sys.argv[2])
y = np.fromfile("y").astype(int)
T = np.eye(y.max() + 1)[y]
if os.path.exists("X"):
    X = np.fromfile("X").reshape(-1, len(y)).T
else:
    X = adelie.matrix.sparse(mmread("X.mtx").tocsc(), n_threads=n_threads)
lambdas = 1 / (np.fromfile("Cs") * len(y) * T.shape[1] ** 1.5)
timings = []
while sum(timings) < 1:
    start = time.perf_counter()
    solver_state = adelie.grpnet(
        X,
        adelie.glm.multinomial(T),
        lmda_path=lambdas,
        early_exit=False,
        progress_bar=False,
        n_threads=n_threads,
    )
    timings.append(time.perf_counter() - start)
coefs = solver_state.betas.toarray().reshape(len(solver_state.intercepts), -1, T.shape[1])
coefs_with_intercept = np.concatenate([coefs, solver_state.intercepts[:, None]], axis=1).swapaxes(
    1, 2
)
np.append(min(timings), coefs_with_intercept).tofile("out")
