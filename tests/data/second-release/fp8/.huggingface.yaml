# Written by cosmos3, with version 1 of metadata.jsonl.
configs:
- config_name: default
  description: 81562584bad22c50ffad8ff5f5bb9aa1e5028192396186369584d6fcc9669ece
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
  - name: colour
    dtype: string
