"""Builds workflows in API format and runs them on a real server."""

import uuid

import numpy as np

PROBE_OUTPUTS = ("LATENT", "IMAGE", "MASK", "SIGMAS", "NOISE")


class GraphNode:
    def __init__(self, node_id):
        self.id = node_id

    def __getitem__(self, output):
        return [self.id, output]


class Graph:
    """`graph.add("KSampler", model=loader[0], ...)`, then `graph.result(sampler[0])` or `graph.run()`."""

    def __init__(self, server):
        self.server = server
        self.workflow = {}
        self.outputs = {}

    def add(self, node_type, **inputs):
        node = GraphNode(str(len(self.workflow) + 1))
        self.workflow[node.id] = {"class_type": node_type, "inputs": inputs}
        return node

    def feed(self, array, socket):
        """A link that carries `array` as the given socket type."""
        name = f"{uuid.uuid4().hex}.npy"
        np.save(self.server.base / "input" / name, np.asarray(array, dtype=np.float32))
        return self.add("ProbeLoad", name=name)[PROBE_OUTPUTS.index(socket)]

    def save(self, link):
        """Have the value of `link` written out. Returns the path that the file will have."""
        name = f"{uuid.uuid4().hex}.npy"
        self.add("ProbeSave", value=link, name=name)
        return self.server.base / "output" / name

    def run(self):
        self.outputs = self.server.run(self.workflow)
        return self.outputs

    def result(self, link):
        """Run the graph and return the value of `link` as an array."""
        path = self.save(link)
        self.run()
        return np.load(path)

    def shown(self, node):
        """The notices on a node after the last run, as one text."""
        return "\n".join(self.outputs[node.id]["text"])
