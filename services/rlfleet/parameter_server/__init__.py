"""The parameter server: manifest, roster, weights and the run's state."""
