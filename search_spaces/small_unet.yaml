task: stereo
space: small_unet.py:SmallUNet
minutes: 5
