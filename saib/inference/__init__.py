"""From a path to an interval. Nothing here knows where the path came from."""
