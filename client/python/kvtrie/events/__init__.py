"""`kvtrie events`, which tells routers which blocks the cluster holds. docs/events.md describes it."""
