"""Local plugins: classes from a user's file, script or notebook, which no package announces."""
