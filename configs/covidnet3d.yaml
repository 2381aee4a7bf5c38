# CovidNet3D-S at its published search size; `space=covidnet3d_l` gives L.
# docs/ct.md lists where this differs from the paper.
task: ct
space: covidnet3d_s
strategy: gumbel
minutes: 60
volume: 16x64x64
batch_size: 64
learning_rate: 1e-3
weight_decay: 0.05
temperature: [1, 1]
logit_rate: 3e-4
candidates: 10
# Given `minutes`: smaller volumes and batches, fewer candidates, and rates for few steps.
short:
  volume: 32x32x32
  batch_size: 16
  calibration_batches: 8
  learning_rate: 5e-3
  logit_rate: 1e-2
  candidates: 2
