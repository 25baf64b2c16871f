"""The ensemblers for concept detection."""
