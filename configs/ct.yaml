# The default CT search, among three families of networks. Without `data=PATH`, on synthetic phantoms.
# `space=resnet3d101`, `densenet3d121` or `mc3_18` trains that baseline for the same time instead.
task: ct
space: ct_families
strategy: gumbel
minutes: 15
weight_decay: 0.2
