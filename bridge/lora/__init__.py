"""LoRAs and other changes to weights, on either engine."""
