"""From logits to text: sampling, and the loop that generates."""
