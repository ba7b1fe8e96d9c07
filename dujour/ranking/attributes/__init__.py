"""The ranker's features from a team's attributes, request context and SQL feature views."""
