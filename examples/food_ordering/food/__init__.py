"""The code of the food-ordering team."""
