"""Work on whole collections: folders, output files, evaluation, quantisation and Ray."""
