"""AlignScore."""
