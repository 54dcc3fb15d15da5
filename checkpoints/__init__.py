"""What a model file is: family, dimensions and number formats, all from its header. Needs only numpy."""
