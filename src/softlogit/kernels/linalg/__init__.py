"""Dense linear algebra that NumPy and SciPy lack or make too slow for small inputs."""
