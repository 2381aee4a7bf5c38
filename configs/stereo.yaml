# The default stereo space on procedural scenes, and on real pairs if `data=PATH` names some.
task: stereo
space: elastic_stereo
minutes: 30
# Working resolution owns no weights: enlarged pairs in the data teach it at a fraction of the cost.
pinned: {resolution: 1}
