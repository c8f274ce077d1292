"""Pack, tile and store of a block, and the choice of blocks."""
