cosmos3_tuned_precision:
  format_version: 1
  num_steps: 4
  a16_steps: [2, 3]
  pinned_layers: []
  reasoner: a16
