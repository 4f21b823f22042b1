"""The one search, made of a metric, an engine, a collector and a filter.

docs/architecture.md follows a query through these modules, and has a glossary of their words.
"""
