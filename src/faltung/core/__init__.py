"""What every back end shares: geometry, types, problems, errors and the choice of an algorithm."""
