# EASNet's fine-tuning, with every choice free:
#   nas3d search easnet_kitti start=runs/easnet data=[KITTI2012, KITTI2015] --out runs/kitti
task: stereo
space: easnet
strategy: shrinking
epochs: 400
phases:
  - epochs: 400
    halve_every: 100
    unlock: [kernel, depth, expand, scales]
    subnets: 6
    loss_weights: [1, 1, 1, 1, 0.667, 0.333]
optimizer: adam
decay: halving
learning_rate: 1e-4
weight_decay: 1e-4
precision: fp32
loss: smooth_l1
batch_size: 2
shards: 8
crop: 320x960
max_disparity: 192
geometry: flipped
real_share: 1
validation_share: 0.1
validation_scenes: 0
calibration_batches: 100
lighten: true
