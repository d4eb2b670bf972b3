# Seeds 10, 11 and 12, in the subfolders 0, 1 and 2.
prompt: The blue triangle slides to the right.
seed: 10
num_outputs: 3
aspect_ratio: 1:1
