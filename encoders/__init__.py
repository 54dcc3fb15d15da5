"""Prompts to ids, images to patches, ids to text."""
