# Trains the supernet inside the package further; nas3d/pretrained/stereo/CARD.md has the command.
task: stereo
space: elastic_stereo
start: shipped
grow: true
seed: 3
steps: 10000
learning_rate: 5e-3
pinned: {resolution: 1, refine.confidence: pixel}
batch_size: 2
crop: 256x512
real_share: 0.25
validation_scenes: 12
scored_subnets: 160
