"""The second stage: a network over named features, which orders the candidates of several sources."""
