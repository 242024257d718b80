"""Formulas. This package imports pandas and formulaic, so it is imported only when one is used.

formulaic supplies the grammar, the transforms and the contrasts. As there, a *factor* is any
operand of a term, such as `sex` or `np.log(income)`. A *variable* is a column of the data.
"""
