"""The classifiers that learn prototypes and class-dependent weights."""
