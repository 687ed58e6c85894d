"""Learners of PCA projections, visual words and Gaussians."""
