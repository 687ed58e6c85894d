"""Saved models and finished runs."""
