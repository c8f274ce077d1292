"""What the tests share: the defining sums, guarded memory, and random cases."""
