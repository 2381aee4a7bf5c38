# FADNet++'s four rounds, on the supernet of all its sizes. Its data is Scene Flow's clean pass:
#   torchrun --nproc-per-node 4 tools/search.py fadnetpp data=SceneFlow/frames_cleanpass --out runs/fadnet
# `space_options={variant: t}`, s, m or full trains that network alone, as the paper does.
task: stereo
space: fadnetpp
distill: 0
epochs: 90
# The weights run from full size to 1/64, and serve both networks.
phases:
  - {epochs: 20, loss_weights: [0.32, 0.16, 0.08, 0.04, 0.02, 0.01, 0.005]}
  - {epochs: 20, loss_weights: [0.6, 0.32, 0.08, 0.04, 0.02, 0.01, 0.005]}
  - {epochs: 20, loss_weights: [0.8, 0.16, 0.04, 0.02, 0.01, 0.005, 0.0025]}
  - {epochs: 30, loss_weights: [1, 0, 0, 0, 0, 0, 0]}
optimizer: amsgrad
decay: halving
learning_rate: 1e-4
weight_decay: 0
precision: fp32
loss: smooth_l1
batch_size: 4
shards: 4
crop: 384x768
max_disparity: 192
geometry: flipped
real_share: 1
validation_share: 0.05
validation_scenes: 0
calibration_batches: 50
lighten: true
# Given `minutes`: the sizes from T to S, with nas3d's optimiser, loss and augmentation.
short:
  space_options: {largest: s, reach: 96, correlation: cosine}
  phases:
    - {loss_weights: [1, 0.5, 0.25, 0.12, 0.06, 0.03, 0.015]}
  learning_rate: 1.5e-2
  random_subnets: 0
  batch_size: 2
  crop: 256x256
  strips: 4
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
