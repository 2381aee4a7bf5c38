# Trains the supernet inside the package further, on a GPU with 16 cores beside it.
# nas3d/pretrained/stereo/CARD.md has the command.
task: stereo
space: elastic_stereo
start: shipped
grow: true
seed: 4
steps: 14000
learning_rate: 6e-3
pinned: {resolution: 1}
batch_size: 10
crop: 320x640
max_disparity: 160
reuse_scenes: true
real_share: 0.2
validation_scenes: 8
calibration_batches: 1
scored_subnets: 320
