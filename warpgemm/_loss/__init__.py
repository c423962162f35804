"""A language model's output layer and its loss, without the logits."""
