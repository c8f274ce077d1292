"""What the SciPy front ends share: filters between arrays of any numeric types, in the cheapest sums that serve."""
