"""A network applied to an input that arrives in chunks. Each node keeps only the samples that later outputs need."""
