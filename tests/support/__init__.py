"""What the tests share: direct summation, guarded memory, and random cases."""
