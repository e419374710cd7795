# Fashion-MNIST again, with a deeper network and more time: under a quarter of an hour on two cores.
extends: fashion_mnist
epochs: 14
label_smoothing: 0.05
data: {validation_split: 0.03, augment: {flip: true, crop: 1}, normalize: {mean: 0.286, std: 0.353}}
model: {filters: [32, 64, 128], hidden: [256], dropout: 0.2}
optimizer: {learning_rate: 3e-3, weight_decay: 0.05}
schedule: {warmup: 1ep}
validation: {target: 0.934}
