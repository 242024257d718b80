"""Standard errors, tests, effects and predictions of unpenalized and Firth fits."""
