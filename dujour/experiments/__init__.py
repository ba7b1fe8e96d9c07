"""Statistics for A/B tests: response attribution, estimators, sequential tests and power analysis."""
