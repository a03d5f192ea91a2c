"""Copying the user's code to hosts. All but `description` is imported at the first sync."""
