"""`clefkit paper`: the factual parts of a team's working notes, as LaTeX."""
