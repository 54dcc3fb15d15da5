"""What a model file is: its tensors, their number formats and the memory they take, all from its header."""
