"""Dropout itself: draw packed words, apply them, and pull the gradient back through them."""
