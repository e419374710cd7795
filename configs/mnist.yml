# 70,000 handwritten digits, 28 by 28 pixels. Keras downloads them, unless data.path is set.
extends: fashion_mnist
data: {name: mnist}
validation: {target: 0.99}
