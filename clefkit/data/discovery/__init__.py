"""Finds a data set's tables and images, however they were named, nested or zipped."""
