"""User and place features: their SQL definitions, and their storage in Feast."""
