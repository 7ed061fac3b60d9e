"""Evidence that jdrop's masks are random. Run `python -m evidence`; see docs/evidence.md."""
