"""Reading and rewriting the draws of any JAX function, through its traced program."""
