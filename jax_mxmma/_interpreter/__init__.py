"""Runs a traced function one equation at a time, so that a handler can replace its products."""
