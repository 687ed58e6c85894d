"""The commands, as functions. Each one builds a request and dispatches it."""
