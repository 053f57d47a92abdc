"""The raw side: containers, layouts, the mapping to features, recorders and the sampler. It knows no v3.0."""
