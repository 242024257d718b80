# This module has only a C interface, which lasso_gap.pxd declares.
