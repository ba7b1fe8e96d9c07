"""The fields of the `tf.train.Example` records that hold logged impressions."""

EXAMPLES_DIRECTORY = "examples"
MAX_POSITION = 50  # later positions in a list are treated as this one
MAX_RECENT_LIKES = 32  # the number of a user's latest likes that an example holds
POPULARITY_FIELDS = ("visitors_7d", "visitors", "rating")
# The lists of a tf.train.Example: first a user's features, then one value for each impression. "" and -1 are unknown.
EXAMPLE_FIELDS = (
    dict.fromkeys(("asker", "user_id", "liked", "home_region", "gender"), "bytes")
    | {"age": "float", "place_id": "bytes", "hour": "int64", "position": "int64"}
    | dict.fromkeys(("shown", "clicks", "seconds", *POPULARITY_FIELDS), "float")
    | {"context": "bytes"}  # a JSON object for each impression, or an empty list if no attribute is request context
)
