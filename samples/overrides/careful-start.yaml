# Keep 16-bit activations for longer at the start, where the layout of the scene is decided.
cosmos3_mixed_precision:
  first_steps: 5
  last_steps: 2
  reasoner: a16
