"""Predicting each training row with a model that has seen neither it nor its group."""
