# Makes the supernet inside the package; nas3d/pretrained/stereo/CARD.md has the command.
task: stereo
space: elastic_stereo
steps: 8000
pinned: {resolution: 1}
real_share: 0.25
validation_scenes: 16
scored_subnets: 240
