"""The classifiers that keep only each class's moments: mean MED, MICD and Gaussian."""
