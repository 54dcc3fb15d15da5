"""Other machines, as the pack sees them."""

from qwenbridge.bridge import machine

APPLE_SILICON = ("Darwin", "arm64", "Darwin Kernel Version 25.1.0: RELEASE_ARM64_T6041")
ROSETTA = ("Darwin", "x86_64", APPLE_SILICON[2])
INTEL_MAC = ("Darwin", "x86_64", "Darwin Kernel Version 24.6.0: RELEASE_X86_64")
LINUX = ("Linux", "x86_64", "#1 SMP")
NO_MLX = "No module named 'mlx'"


def steer(monkeypatch, identity, problem=None):
    monkeypatch.setattr(machine, "identity", lambda: identity)
    monkeypatch.setattr(machine, "mlx_problem", lambda: problem)
