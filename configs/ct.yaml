# Gumbel search of the default CT space. Without `data=PATH`, on synthetic phantoms.
# `space=resnet3d101`, `densenet3d121` or `mc3_18` trains that baseline for the same time instead.
task: ct
space: compact_ct
strategy: gumbel
minutes: 15
weight_decay: 0.2
