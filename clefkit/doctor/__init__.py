"""`clefkit doctor`: checks the machine, and a recipe's pretrained models and stated memory."""
