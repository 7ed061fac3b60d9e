"""Monte Carlo dropout for any model. It imports no Flax."""
