"""Judging each training row by a model that lacks it, or that lacks its whole group."""
