"""The same GRPO steps in Foveate, in TRL and in a bare script. See docs/performance.md."""
