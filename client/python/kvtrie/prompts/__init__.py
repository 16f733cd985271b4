"""Finds an engine's prompts from outside it: `kvtrie lookup`, `pin`, `unpin` and `explain`. See docs/prompts.md."""
