"""Softmax with its cross-entropy."""
