"""What NNX and Linen share. Nothing here imports Flax."""
