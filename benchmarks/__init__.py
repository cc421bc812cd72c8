"""Checks each op against the reference, then times it beside eager torch and its peers."""
