"""Training on several devices and several workers, with tf.distribute."""
