"""A keras-hub task, which splits raw text with its own preprocessor.

Back ends: tensorflow
"""

import keras
import keras_hub
import numpy as np

keras.utils.set_random_seed(0)
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
texts = [" ".join(np.random.choice(words[5:], 3)) for _ in range(16)]
tokenizer = keras_hub.models.BertTokenizer(words)
preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
backbone = keras_hub.models.BertBackbone(len(words), 1, 1, 4, 4, max_sequence_length=6)
model = keras_hub.models.BertTextClassifier(backbone, num_classes=2, preprocessor=preprocessor)
model.fit(texts, np.array([int("good" in each) for each in texts]), batch_size=4, epochs=3)
