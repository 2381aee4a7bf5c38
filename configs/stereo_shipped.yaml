# Trains the supernet inside the package further; nas3d/pretrained/stereo/CARD.md has the command.
task: stereo
space: elastic_stereo
start: shipped
seed: 4
steps: 1400
learning_rate: 1.5e-3
pinned: {resolution: 1, refine.confidence: pixel}
batch_size: 2
crop: 256x512
max_disparity: 128
real_share: 0.2
validation_scenes: 8
scored_subnets: 160
