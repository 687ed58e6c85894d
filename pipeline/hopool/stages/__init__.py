"""The steps that commands are made of. They submit tasks through an `ExecutionContext`."""
