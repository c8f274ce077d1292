"""The public functions and layers: arguments in, a validated problem out."""
