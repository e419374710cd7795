# 1,797 handwritten digits of 8 by 8 pixels. Needs no download, and takes seconds.
epochs: 10
batch_size: 32
data: {name: digits}
model: {name: small_cnn, filters: [32, 64]}
optimizer: {name: adamw, learning_rate: 3e-3}
schedule: {name: cosine, warmup: 1ep}
validation: {metric: accuracy, target: 0.97}
