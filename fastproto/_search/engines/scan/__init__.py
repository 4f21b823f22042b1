"""The engines that put every pair through a tile."""
