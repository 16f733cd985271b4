"""The main job on one machine: prefill in one process, a node in a second, decode in a third."""
