"""Dynamo's private API. Every patch here lasts for one compile, under Dynamo's own lock."""
