"""The maths: arrays in, arrays out. Knows nothing of SQL, HTTP or the environment."""
