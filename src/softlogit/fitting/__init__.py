"""Complete fits: preprocessing, solver selection, model selection and results."""
