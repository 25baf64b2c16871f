"""`run export` and `run import`: a run and its models as one zip."""
