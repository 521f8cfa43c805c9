"""Keeps Dynamo's picture of the program true."""
