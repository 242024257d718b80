"""Fits with a ridge penalty or none: the plan of phases, their solvers and the certificate."""
