# Written by cosmos3, with version 1 of metadata.jsonl.
configs:
- config_name: default
  description: 184b5ca8fb98dd7d64c8172826691997cf8b7c3b15d63a60e8334c3b844568d3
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
