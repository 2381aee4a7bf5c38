# What `nas3d adapt` runs. It sets `start`, `data` and the start's space.
task: stereo
space: elastic_stereo
start: shipped
minutes: 10
learning_rate: 2e-3
photometric: 4
geometry: kept
real_share: 0.75
batch_size: 2
crop: 192x448
max_disparity: 128
validation_scenes: 0
calibration_batches: 10
