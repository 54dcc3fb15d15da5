"""The families that a tooltip may speak of, from the table."""

from ..encoders.references import takes_layout
from ..families import FAMILIES, titles

ANY = titles(joiner="or")
WITH_ENCODER = titles(lambda family: family.encoder, "or")
WITHOUT_ENCODER = titles(lambda family: not family.encoder)
WITHOUT_VAE = titles(lambda family: not family.vae_kind)
EDITING_WITH_VAE = titles(lambda family: family.vae_kind and family.reference_rule)
WITH_CONTROLNET = titles(lambda family: family.control, "or")
WITH_LAYOUT = titles(takes_layout)
WITH_TRAINED_LENGTH = titles(lambda family: family.trained_length)
FIRST_EDITIONS = " or ".join(family.first_edition.title for family in FAMILIES.values() if family.first_edition)
