"""The commands `faltung bench` and `faltung info`: cases, peers, the race between them, and its report."""
