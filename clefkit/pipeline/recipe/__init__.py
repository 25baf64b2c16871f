"""What to build: a recipe, its settings, and the plan that they resolve to."""
