"""Work on whole collections: running them here or on Ray, and their result files."""
