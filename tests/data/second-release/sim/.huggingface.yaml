# Written by cosmos3, with version 1 of metadata.jsonl.
configs:
- config_name: default
  description: 118bffde77a4b3dc8c4dcff72b9ac84d89d26d1d57e9ff45f577eb5b2c5422a4
  data_files:
  - split: train
    path:
    - metadata.jsonl
    - '**/vision.mp4'
  features:
  - name: video
    dtype: video
  - name: name
    dtype: string
  - name: prompt
    dtype: string
  - name: seed
    dtype: int64
  - name: kind
    dtype: string
  - name: sha256
    dtype: string
