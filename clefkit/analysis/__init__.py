"""Comparing and reporting on finished runs."""
