"""Running workloads, and reporting on them."""
