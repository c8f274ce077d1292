"""The graph's operators. Each says its output types, its meaning in NumPy, how its axes map, and how it lowers."""
