# EASNet by progressive shrinking, as published. Its data is Scene Flow's final pass:
#   torchrun --nproc-per-node 8 tools/search.py easnet data=SceneFlow/frames_finalpass --out runs/easnet
task: stereo
space: easnet
strategy: shrinking
epochs: 172
phases:
  - {epochs: 64, loss_weights: &weights [1, 1, 1, 1, 0.667, 0.333]}
  - {epochs: 27, warm_up: 2, rate: 0.5, loss_weights: *weights, unlock: kernel}
  - {epochs: 27, warm_up: 2, rate: 0.5, loss_weights: *weights, unlock: depth, subnets: 2}
  - {epochs: 27, warm_up: 2, rate: 0.5, loss_weights: *weights, unlock: expand, subnets: 4, sort_channels: true}
  - {epochs: 27, warm_up: 2, rate: 0.5, loss_weights: *weights, unlock: scales, subnets: 6}
optimizer: adam
decay: cosine
learning_rate: 1e-3
weight_decay: 1e-4
precision: fp32
loss: smooth_l1
batch_size: 2
shards: 8
crop: 384x768
max_disparity: 192
geometry: flipped
real_share: 1
validation_share: 0.05
validation_scenes: 0
calibration_batches: 100
lighten: true
# Given `minutes`: a lighter network, with nas3d's optimiser, loss and augmentation.
short:
  space_options: {widths: light, reach: 96, correlation: cosine}
  phases:
    - {epochs: 20, loss_weights: *weights}
    - {epochs: 10, ends_share: 0.7, loss_weights: *weights, unlock: kernel}
    - {epochs: 10, ends_share: 0.7, loss_weights: *weights, unlock: depth}
    - {epochs: 20, ends_share: 0.7, loss_weights: *weights, unlock: expand, sort_channels: true}
    - {epochs: 40, ends_share: 0.7, loss_weights: *weights, unlock: scales}
  learning_rate: 1.5e-2
  batch_size: 2
  crop: 72x288
  optimizer: muon
  decay: linear
  weight_decay: 0.02
  precision: auto
  loss: robust
  shards: null
  lighten: false
  max_disparity: 96
  geometry: varied
  validation_share: 0.25
  calibration_batches: 6
