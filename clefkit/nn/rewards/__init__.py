"""Trains a captioner to raise metrics: self-critical training, and GRPO."""
