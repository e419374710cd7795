# Fine-tunes DistilBERT on your texts: fitrig train text --data.path=reviews.csv
epochs: 2
batch_size: 16
data: {name: text}
model: {name: distilbert/distilbert-base-uncased, dropout: 0.1}
optimizer: {name: adamw, learning_rate: 5e-5, weight_decay: 0.01}
schedule: {name: polynomial, warmup: 0.1ep}
callbacks: {log_every: 0.1ep}
validation: {metric: accuracy}
