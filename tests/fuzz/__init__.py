"""Random programs, compared with the dense computation in float64. `make fuzz` runs them until its time is up."""
