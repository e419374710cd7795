"""All that differs between Keras 2.6, Keras 3's back ends, tf.distribute and the IPU.

This is the only part of the library that touches Keras's private attributes.
"""
