"""HiDream-O1: one Qwen3-VL that reads the prompt and draws pixels."""
