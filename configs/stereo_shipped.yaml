# Trains the supernet inside the package further; nas3d/pretrained/stereo/CARD.md has the command.
task: stereo
space: elastic_stereo
start: shipped
start_share: 0.3
seed: 4
steps: 3200
learning_rate: 3e-3
pinned: {resolution: 1, refine.confidence: pixel}
drawn: {resolution: [0.5, 0.625, 0.75, 1]}
batch_size: 2
crop: 256x512
real_share: 0.25
validation_scenes: 12
