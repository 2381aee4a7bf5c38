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
