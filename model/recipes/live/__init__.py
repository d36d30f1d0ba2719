"""The default recipe, which computes hᵤ from the user's history at request time."""
