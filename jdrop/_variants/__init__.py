"""The variants of dropout."""
