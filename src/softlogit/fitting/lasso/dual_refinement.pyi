# This module has only a C interface, which dual_refinement.pxd declares.
