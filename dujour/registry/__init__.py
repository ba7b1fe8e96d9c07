"""Recipes, releases and the files of a release."""
