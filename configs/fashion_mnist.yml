# 70,000 photographs of clothes, 28 by 28 pixels. A minute or so on two cores.
epochs: 3
batch_size: 64
data: {name: fashion_mnist, validation_split: 0.05}
model: {name: small_cnn, filters: [16, 40], hidden: [256], dropout: 0.1}
optimizer: {name: adamw, learning_rate: 3e-3}
schedule: {name: cosine, warmup: 0.25ep}
validation: {metric: accuracy, target: 0.91}
