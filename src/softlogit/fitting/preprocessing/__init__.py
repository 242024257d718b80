"""Transforms between the user's rows, classes and units and the solver's."""
