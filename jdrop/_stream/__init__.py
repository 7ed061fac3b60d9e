"""The mask stream of docs/stream.md, as integer arithmetic that also traces inside a kernel."""
