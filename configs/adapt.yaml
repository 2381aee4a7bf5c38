# What `nas3d adapt` runs. It sets `start`, `data` and the start's space; with truth, `photometric: 0`.
task: stereo
space: elastic_stereo
start: shipped
minutes: 10
learning_rate: 7e-3
distill: 0
photometric: 2
real_share: 0.75
batch_size: 2
crop: 192x448
max_disparity: 128
validation_share: 0.125
validation_scenes: 0
calibration_batches: 10
