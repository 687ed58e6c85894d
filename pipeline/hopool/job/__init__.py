"""The typed, immutable settings of a job, and how presets and overrides resolve to them."""
