# Trains the supernet inside the package further; nas3d/pretrained/stereo/CARD.md has the command.
task: stereo
space: elastic_stereo
start: shipped
start_share: 0.5
seed: 2
steps: 5000
learning_rate: 3e-3
pinned: {resolution: 1}
real_share: 0.2
validation_scenes: 16
scored_subnets: 240
