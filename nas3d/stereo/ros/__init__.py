"""The ROS 2 node. It needs the user's own ROS."""
