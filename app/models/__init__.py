"""Finding a model: sources, recipes, labels, conversion and the cache."""
