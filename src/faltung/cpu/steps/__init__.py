"""The steps that algorithms are built from: pack, tile and store, and the blocking that feeds them."""
