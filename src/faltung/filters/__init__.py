"""What the SciPy fronts share: filters between arrays of any numeric types, in the cheapest sums that serve."""
