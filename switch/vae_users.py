"""For which models the nodes work that take a VAE."""

from collections.abc import Collection

from .graph import Graph


def other_user(graph: Graph, vae: str, models: Collection[str]) -> str | None:
    """A node that takes the VAE and works for another model than these, or for none. All are given by node id."""
    sampling, after = (
        {model: {use.node for use in graph.follow(model, types)} for model in graph.sources("MODEL")}
        for types in (("MODEL",), ("MODEL", "LATENT"))
    )
    for user, _ in graph.follow(vae, ("VAE",)):
        fed = {use.node for use in graph.follow(user, ("LATENT", "CONDITIONING"))}
        served = {model for model in sampling if user in after[model] or fed & sampling[model]}
        passes_it_on = graph.follow(user, ("VAE",))  # as a pipe or a switch does, which need serve no model itself
        if served - set(models) or not (served or passes_it_on):
            return user
    return None
