# Fashion-MNIST again, with a deeper network and more time: under a quarter of an hour on two cores.
extends: fashion_mnist
epochs: 8
label_smoothing: 0.1
data: {validation_split: 0.03, augment: {flip: true}, normalize: {mean: 0.286, std: 0.353}}
model: {filters: [32, 64, 128], repeats: [1, 2, 2], hidden: [], dropout: 0.3}
optimizer: {learning_rate: 2e-3, weight_decay: 0.1}
schedule: {name: polynomial, warmup: 1ep}
validation: {target: 0.934}
